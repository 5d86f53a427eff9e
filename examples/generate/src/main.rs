//! Streams a language model's answer to a prompt, on the best device in a plugin folder.

mod config;
mod decoder;
mod hub;
mod llama;
mod measure;
mod text;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use opdock::safetensors::Checkpoint;
use opdock::{Certificates, Device, Runtime};

use config::Config;
use decoder::Decoder;
use llama::{Llama, Weights};
use text::Vocabulary;

/// Streams a Llama model's answer to a prompt, on the best device in a plugin folder.
#[derive(Parser)]
struct Arguments {
    /// A folder with the model's files, or its name on Hugging Face.
    #[arg(default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// Your message to the model.
    #[arg(long, default_value = "Why is the sky blue?")]
    prompt: String,
    /// Continue the prompt as it is, without the model's chat template.
    #[arg(long)]
    raw: bool,
    /// The most tokens in the answer.
    #[arg(long, default_value_t = 256)]
    tokens: usize,
    /// Above 0, tokens are drawn at random, and more freely the higher it is.
    #[arg(long, default_value_t = 0.0)]
    temperature: f64,
    /// Decides those draws.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How the weights are kept. Fewer bits take less memory, and are less accurate.
    #[arg(long, value_enum, default_value = "f32")]
    weights: Weights,
    /// Run on the best device of the plugins in this folder, and not on the built-in CPU.
    #[arg(long, value_name = "FOLDER")]
    plugins: Option<PathBuf>,
    /// Pass over any plugin that has no certificate beside it.
    #[arg(long)]
    require_certificate: bool,
    /// Run on this device, as NAME or NAME:INDEX, and not on the best.
    #[arg(long)]
    device: Option<String>,
    /// A setting for a driver. It may be given several times.
    #[arg(long = "option", value_name = "DRIVER.NAME=VALUE")]
    options: Vec<String>,
    /// The most threads that a device computes on.
    #[arg(long)]
    threads: Option<usize>,
    /// Print the tokens a second for a prompt and for an answer of those lengths, as JSON.
    #[arg(long, value_name = "PROMPT,NEW", value_parser = two_lengths)]
    bench: Option<(usize, usize)>,
    /// Print the model's perplexity on a text file.
    #[arg(long, value_name = "FILE", conflicts_with = "bench")]
    perplexity: Option<PathBuf>,
}

fn two_lengths(text: &str) -> Result<(usize, usize)> {
    let (prompt, new) = text.split_once(',').context("it must be two numbers, such as 128,64")?;
    let lengths = (prompt.trim().parse()?, new.trim().parse()?);
    ensure!(lengths.0 > 0 && lengths.1 > 0, "neither may be 0");
    Ok(lengths)
}

fn main() -> ExitCode {
    env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("warn,tk_encode=error"))
        .init();
    match run(&Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.downcast_ref().is_some_and(is_closed_pipe) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn is_closed_pipe(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::BrokenPipe
}

fn run(arguments: &Arguments) -> Result<()> {
    let device = choose_device(arguments)?;
    let folder = hub::model_folder(&arguments.model)?;
    let config = Config::read(&folder)?;
    let model = Llama::load(config, &Checkpoint::open(&folder)?, arguments.weights, &device)?;
    if let Some((prompt, new)) = arguments.bench {
        return Ok(writeln!(io::stdout(), "{}", measure::speed(&model, prompt, new)?)?);
    }
    let vocabulary = Vocabulary::read(&folder, model.config.vocab_size)?;
    let Some(file) = &arguments.perplexity else { return answer(&model, vocabulary, arguments) };
    let text =
        std::fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    let tokens = vocabulary.encode(&text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))?;
    let perplexity = measure::perplexity(&model, &tokens)?;
    Ok(writeln!(io::stdout(), "{perplexity:.4} on {} tokens", tokens.len())?)
}

fn choose_device(arguments: &Arguments) -> Result<Device> {
    let mut builder = Runtime::builder().profile_from_env()?.check_from_env()?;
    if arguments.require_certificate {
        builder = builder.certificates(Certificates::Require);
    }
    if let Some(threads) = arguments.threads {
        builder = builder.threads(threads);
    }
    for option in &arguments.options {
        let (key, value) = option
            .split_once('=')
            .with_context(|| format!("the option {option:?} has no value"))?;
        builder = builder.option(key, value)?;
    }
    let runtime = builder.build();
    runtime.set_seed(arguments.seed);
    let plugins = arguments.plugins.as_ref().map(|it| runtime.load_folder(it)).transpose()?;
    for (driver, _) in arguments.options.iter().filter_map(|it| it.split_once('.')) {
        if runtime.plugins().iter().all(|plugin| plugin.name() != driver) {
            eprintln!("warning: an option is for the driver {driver:?}, which is not loaded");
        }
    }
    if let Some(name) = &arguments.device {
        return Ok(runtime.device(name)?);
    }
    let choice = match arguments.plugins.as_ref().zip(plugins) {
        Some((folder, plugins)) => runtime
            .best_device_of(&plugins)
            .with_context(|| format!("cannot run on the plugins in {}", folder.display()))?,
        None => runtime.best_device()?,
    };
    eprintln!("Running on {choice}");
    Ok(choice.device)
}

fn answer(model: &Llama, vocabulary: Vocabulary, arguments: &Arguments) -> Result<()> {
    let mut tokens = match arguments.raw {
        true => vocabulary.encode(&arguments.prompt)?,
        false => vocabulary.encode_message(&arguments.prompt)?,
    };
    ensure!(!tokens.is_empty(), "the prompt is empty");
    let (length, context) = (tokens.len(), model.config.context());
    ensure!(
        length < context,
        "the prompt's {length} tokens leave no room in the model's context, which config.json gives as {context}"
    );
    let most = arguments.tokens.min(context - length);
    let mut decoder = Decoder::new(model, tokens.len() + most)?;
    let (mut stream, mut out) = (vocabulary.stream(&tokens), io::stdout());
    for _ in 0..most {
        tokens = vec![decoder.next_token(&tokens, arguments.temperature)?];
        if model.config.is_end(tokens[0]) {
            break;
        }
        let text = stream.step(&tokens).map_err(anyhow::Error::from_boxed)?;
        write!(out, "{}", text.unwrap_or_default())?;
        out.flush()?;
    }
    Ok(writeln!(out)?)
}
