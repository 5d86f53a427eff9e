//! Cargo keeps the host's crates free of cycles, and this does the same for the modules of each.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use regex::Regex;

/// The code of a module and of all within it, without its comments and tests.
fn code(path: &Path) -> String {
    if path.is_dir() {
        return path.read_dir().unwrap().map(|entry| code(&entry.unwrap().path())).collect();
    }
    let is_code = path.extension().is_some_and(|it| it == "rs")
        && !["tests.rs", "properties.rs"].iter().any(|name| path.ends_with(name));
    let text = if is_code { std::fs::read_to_string(path).unwrap() } else { String::new() };
    let text = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    text.lines().filter(|line| !line.trim_start().starts_with("//")).collect::<Vec<_>>().join("\n")
}

/// For each top-level module, the others that it names, also by way of the crate's exports.
fn uses(source: &Path) -> BTreeMap<String, BTreeSet<String>> {
    let word = Regex::new(r"\w+").unwrap();
    let paths = source.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let name = |path: &PathBuf| path.file_stem().unwrap().to_str().unwrap().to_owned();
    let mut modules: BTreeMap<String, String> = BTreeMap::new();
    paths.for_each(|path| *modules.entry(name(&path)).or_default() += &code(&path));
    let root = modules.remove("lib").unwrap();
    modules.remove("bin");

    let mut homes: BTreeMap<&str, &str> = modules.keys().map(|it| (&**it, &**it)).collect();
    for export in Regex::new(r"use (\w+)::([^;]+);").unwrap().captures_iter(&root) {
        let (_, [module, names]) = export.extract();
        for name in word.find_iter(names).filter(|_| modules.contains_key(module)) {
            homes.entry(name.as_str()).or_insert(module);
        }
    }
    let path = Regex::new(r"crate::(\w+|\{[^;]+\})").unwrap();
    let used = |module: &str, code: &str| {
        let names =
            path.captures_iter(code).flat_map(|it| word.find_iter(it.get(1).unwrap().as_str()));
        let homes = names.filter_map(|name| homes.get(name.as_str()));
        homes.filter(|&&home| home != module).map(ToString::to_string).collect()
    };
    modules.iter().map(|(module, code)| (module.clone(), used(module, code))).collect()
}

#[test]
fn no_crate_has_a_cycle_among_its_modules() {
    for source in ["base/src", "driver/src", "exec/src", "src"] {
        let mut left = uses(&Path::new(env!("CARGO_MANIFEST_DIR")).join(source));
        assert!(left.values().any(|used| !used.is_empty()), "{source}: no use was found");
        // Peel off the modules that use none of the rest. A cycle never comes off.
        while let Some(lowest) =
            left.iter().find(|(_, used)| used.iter().all(|it| !left.contains_key(it)))
        {
            left.remove(&lowest.0.clone());
        }
        assert!(left.is_empty(), "{source} has a cycle among {left:#?}");
    }
}
