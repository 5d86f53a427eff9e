//! Trains a small convolutional network to read handwritten digits, on any device.
//!
//! The data goes to the device once. After that, only each epoch's loss and the final count of
//! right answers come back, besides the small reads with which operators check their indices.

mod data;
mod network;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::Parser;
use opdock::optim::AdamW;
use opdock::{DType, Device, Runtime, Tensor};

use crate::data::Digits;
use crate::network::Network;

const BATCH: i64 = 32;
/// The learning rate of the first epoch, from which it falls evenly towards zero.
const LEARNING_RATE: f64 = 0.01;

/// Trains a classifier of handwritten digits, and tests it on digits that it has not seen.
#[derive(Parser)]
struct Options {
    /// A plugin to load
    #[arg(long, value_name = "PATH")]
    plugin: Option<PathBuf>,
    /// The device [default: the plugin's, else cpu]
    #[arg(long, value_name = "NAME[:INDEX]")]
    device: Option<String>,
    /// Fails rather than run any operator on the host
    #[arg(long)]
    strict: bool,
    /// The passes over the training set
    #[arg(long, default_value_t = 8)]
    epochs: u32,
    /// Decides the first weights and the order of the batches, the same on every device
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn main() -> Result<()> {
    env_logger::init_from_env(env_logger::Env::default().default_filter_or("warn"));
    let options = Options::parse();
    let device = open(&options)?;
    let (training, held_out) = Digits::load(&device)?;
    let network = Network::new(&device)?;
    let mut optimizer = AdamW::new(&network.parameters())?;

    let (mut out, start, epochs) = (io::stdout(), Instant::now(), options.epochs);
    writeln!(out, "training on {} digits, on {device}", training.count())?;
    for epoch in 1..=epochs {
        optimizer.learning_rate(LEARNING_RATE * f64::from(epochs - epoch + 1) / f64::from(epochs));
        let loss = train_epoch(&network, &mut optimizer, &training)?;
        writeln!(out, "epoch {epoch:>2}/{epochs}  loss {loss:.4}  {:.1?}", start.elapsed())?;
    }

    let right = network.predict(&held_out.images)?.eq(&held_out.labels)?.sum(&[0], false)?;
    let (right, count) = (right.item()?.to_i64(), held_out.count());
    let percent = 100.0 * right as f64 / count as f64;
    writeln!(out, "held-out accuracy: {percent:.1}% ({right} of {count})")?;
    Ok(writeln!(out, "{:#?}", device.counters())?)
}

fn open(options: &Options) -> Result<Device> {
    let runtime = Runtime::builder().profile_from_env()?.check_from_env()?.build();
    runtime.set_strict(options.strict);
    runtime.set_seed(options.seed);
    let plugin = options.plugin.as_ref().map(|path| runtime.load(path)).transpose()?;
    let default = plugin.as_ref().map_or("cpu", |plugin| plugin.name());
    Ok(runtime.device(options.device.as_deref().unwrap_or(default))?)
}

/// One pass over the digits. It gives their mean loss.
fn train_epoch(network: &Network, optimizer: &mut AdamW, digits: &Digits) -> Result<f64> {
    // Summed on the device, since reading each batch's loss would wait for it.
    let total = Tensor::zeros(digits.images.device(), &[], DType::F32)?;
    for batch in digits.shuffled_batches(BATCH)? {
        let (loss, gradients) = network.loss_and_gradients(&batch)?;
        optimizer.step(&gradients)?;
        total.add_(&loss.mul(batch.count())?)?;
    }
    Ok(total.item()?.to_f64() / digits.count() as f64)
}
