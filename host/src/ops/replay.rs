//! Running a step again without the host's work for its calls.

use std::sync::atomic::Ordering;

use opdock_exec::{Obstacle, Tape};

use super::router;
use crate::{Device, Result};

/// A step that is recorded once, and whose launches then run again, as a CUDA graph's do.
///
/// It is for steps of many small calls, such as decoding one token. A replay does not call the
/// closure, so it uses the same tensors, views and numbers as the first run. Give it new inputs by
/// writing to those tensors in place. To change anything else, start a new `Replay`. Create a
/// tensor that must keep its value between runs before the first, or each replay resets it.
///
/// ```
/// use opdock::{DType, Replay, Runtime, Tensor};
///
/// let device = Runtime::new().device("reference")?;
/// let input = Tensor::zeros(&device, &[2], DType::F32)?;
/// let mut step = Replay::new(&device);
/// for value in [1.0_f32, 2.0, 3.0] {
///     input.fill_(value)?;
///     let output = step.run(|| (&input * 10)?.sum(&[0], false))?;
///     assert_eq!(output.to_vec::<f32>()?, [20.0 * value]);
/// }
/// assert_eq!(step.obstacle(), None);
/// # Ok::<(), opdock::Error>(())
/// ```
pub struct Replay<T> {
    device: Device,
    /// What the latest call of the closure gave, with its launches.
    latest: Option<(T, std::result::Result<Tape, Obstacle>)>,
}

impl<T> Replay<T> {
    /// For a step that works on that device alone.
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), latest: None }
    }

    /// Runs the step. A replay overwrites the tensors that the first run returned, so copy any that
    /// must outlast the next run.
    ///
    /// A step with an [`obstacle`](Self::obstacle) is called each time, and so is still right.
    /// After an error, the next run records anew.
    pub fn run(&mut self, step: impl Fn() -> Result<T>) -> Result<&T> {
        let (device, earlier) = (&self.device, self.latest.take());
        let latest = match earlier {
            Some((result, Ok(tape))) if device.flush().can_replay(&tape) => {
                let replay = || device.flush().replay(&router::caller(), &tape).map(router::note);
                router::scoped("replay", None, device, replay).map(|()| (result, Ok(tape)))?
            }
            Some((_, Err(obstacle))) => (step()?, Err(obstacle)),
            _ => record(device, step)?,
        };
        Ok(&self.latest.insert(latest).0)
    }

    /// Why the step is not replayed, if its first run has shown that it cannot be.
    ///
    /// - It draws random numbers, or the size of a result depends on the data.
    /// - It moves data to or from the host, as reading a value, checking indices and the host route do.
    /// - It launches nothing on the device.
    /// - Its temporaries take over 64 MiB, or it has over 131,072 launches. A recording keeps them all.
    /// - Another thread used the device, or another step was being recorded, during the first run.
    pub fn obstacle(&self) -> Option<&'static str> {
        self.latest.as_ref()?.1.as_ref().err().copied()
    }
}

fn record<T>(
    device: &Device,
    step: impl Fn() -> Result<T>,
) -> Result<(T, std::result::Result<Tape, Obstacle>)> {
    let draws = || device.settings().draws.load(Ordering::Relaxed);
    let (earlier, (result, mut tape)) = (draws(), device.queue().record(step)?);
    if draws() != earlier {
        tape = Err("it draws random numbers");
    }
    if let Err(obstacle) = tape {
        log::info!("a step on {device} will not be replayed, since {obstacle}");
    }
    Ok((result, tape))
}
