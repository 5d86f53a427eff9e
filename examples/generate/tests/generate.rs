//! The example on a tiny model with random weights. `python/tests/test_generate.py` has a real one.

use std::fs;
use std::path::Path;
use std::process::Command;

use opdock::{DType, Runtime, Tensor, safetensors};
use serde_json::{Value as Json, json};
use tempfile::TempDir;

fn config() -> Json {
    json!({
        "model_type": "llama", "vocab_size": 26, "hidden_size": 64, "intermediate_size": 96,
        "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2,
        "max_position_embeddings": 16, "rms_norm_eps": 1e-5,
    })
}

/// Its tokens are the small letters.
fn model() -> TempDir {
    let (folder, device) = (tempfile::tempdir().unwrap(), Runtime::new().device("cpu").unwrap());
    let shapes: [(&str, &[i64]); 12] = [
        ("model.embed_tokens", &[26, 64]),
        ("model.layers.0.input_layernorm", &[64]),
        ("model.layers.0.self_attn.q_proj", &[64, 64]),
        ("model.layers.0.self_attn.k_proj", &[32, 64]),
        ("model.layers.0.self_attn.v_proj", &[32, 64]),
        ("model.layers.0.self_attn.o_proj", &[64, 64]),
        ("model.layers.0.post_attention_layernorm", &[64]),
        ("model.layers.0.mlp.gate_proj", &[96, 64]),
        ("model.layers.0.mlp.up_proj", &[96, 64]),
        ("model.layers.0.mlp.down_proj", &[64, 96]),
        ("model.norm", &[64]),
        ("lm_head", &[26, 64]),
    ];
    let weights = shapes
        .map(|(_, shape)| (Tensor::randn(&device, shape, DType::F32).unwrap() * 0.4).unwrap());
    let names = shapes.map(|(name, _)| format!("{name}.weight"));
    safetensors::save_sharded(folder.path(), names.iter().zip(&weights), 50_000).unwrap();
    let vocabulary = Json::from_iter(('a'..='z').map(String::from).zip(0..));
    let tokenizer = json!({
        "version": "1.0", "added_tokens": [], "decoder": { "type": "Fuse" },
        "model": { "type": "BPE", "vocab": vocabulary, "merges": [] },
    });
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(folder.path().join("config.json"), format!("\u{feff}{}\r\n", config())).unwrap();
    folder
}

/// What it printed if it succeeded, and else its error.
fn generate(model: &Path, arguments: &str) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_generate"));
    let output = command.arg(model).args(arguments.split_whitespace()).output().unwrap();
    let [out, error] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(!error.contains("panicked"), "{error}");
    if output.status.success() { Ok(out.trim().into()) } else { Err(error) }
}

#[test]
fn the_cache_and_the_device_change_no_token() {
    let model = model();
    let answer = generate(model.path(), "--prompt hello").unwrap();
    assert_eq!(answer.len(), 16 - 5, "{answer}");
    assert!(answer.bytes().any(|it| it != answer.as_bytes()[0]), "{answer}");
    let later = generate(model.path(), &format!("--prompt hello{}", &answer[..6]));
    assert_eq!(later.unwrap(), answer[6..]);
    for name in ["libopdock_core.so", "libopdock_minimal.so"] {
        let plugins = tempfile::tempdir().unwrap();
        fs::copy(std::env::current_exe().unwrap().with_file_name(name), plugins.path().join(name))
            .unwrap();
        let arguments = format!("--prompt hello --plugins {}", plugins.path().display());
        assert_eq!(generate(model.path(), &arguments).unwrap(), answer);
    }
}

#[test]
fn fewer_bits_stay_near_in_perplexity() {
    let model = model();
    let text = model.path().join("text");
    fs::write(&text, "thequickbrownfoxjumpsoverthelazydog".repeat(4)).unwrap();
    let [exact, rounded @ ..] = ["f32", "bf16", "int8", "int4"].map(|weights| {
        let line =
            generate(model.path(), &format!("--weights {weights} --perplexity {}", text.display()));
        line.unwrap().strip_suffix(" on 140 tokens").unwrap().parse::<f64>().unwrap()
    });
    for (own, tolerance) in rounded.into_iter().zip([0.02, 0.02, 0.2]) {
        assert!(own != exact && (own / exact - 1.0).abs() < tolerance, "{own} and {exact}");
    }
    let speed: Json = generate(model.path(), "--bench 8,4").unwrap().parse().unwrap();
    assert!(speed["prompt"].is_f64() && speed["decode"].is_f64());
}

#[test]
fn bad_input_names_its_cause_and_its_file() {
    let model = model();
    let fails = |arguments: &str, words: [&str; 2]| {
        let error = generate(model.path(), arguments).unwrap_err();
        assert!(words.iter().all(|word| error.contains(word)), "{error}");
    };
    fails("--prompt abcdefghijklmnop", ["context", "config.json"]);
    fails(&format!("--plugins {}", model.path().display()), ["no usable driver", "cannot run on"]);
    let changes = [
        ("model_type", json!("gpt2"), ["gpt2", "config.json"]),
        ("rope_scaling", json!({ "factor": 8 }), ["rope_scaling", "config.json"]),
        ("num_attention_heads", json!(0), ["0 attention heads", "config.json"]),
        ("num_hidden_layers", json!(2), ["no tensor named \"model.layers.1.", "index.json"]),
        ("intermediate_size", json!(32), ["[96, 64], where [32, 64]", ".safetensors"]),
    ];
    for (key, value, words) in changes {
        let mut changed = config();
        changed[key] = value;
        fs::write(model.path().join("config.json"), changed.to_string()).unwrap();
        fails("--prompt a", words);
    }
    assert!(generate(&model.path().join("gone"), "").unwrap_err().contains("neither a folder"));
}
