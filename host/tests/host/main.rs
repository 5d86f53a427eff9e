//! The host as an application sees it, on the built-in and the example drivers.

mod calls;
mod command;
mod custom;
mod deferral;
mod faults;
mod fitting;
mod fusion;
mod layers;
mod lists;
mod loading;
mod memory;
mod meta;
mod opcheck;
mod pointwise;
mod profile;
mod profile_commands;
mod results;
mod routes;
mod row_fusion;
mod rows;
mod support;
mod threads;
mod tuning;
mod views;
mod vmap;
