//! The side of the suite that touches the driver. It only runs what it is sent, so that a crash,
//! a hang or a stray write spoils no verdict.

mod child;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Barrier;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use opdock::internal::testing;
use opdock::{Error, Operator, Plugin, Runtime};
use opdock_plugin::{Options, Table};
use serde::{Deserialize, Serialize};

pub(crate) use child::{serve_if_child, test_name};

use crate::case::{Case, Observation};
use crate::description::Description;
use crate::device::{Attempt, Device};
use crate::memory::Scenario;
use crate::observe::observe;
use crate::repeat;
use child::Child;

/// How often each thread runs a case.
const REPEATS: usize = 20;

/// Which device to test.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Target {
    /// A path. Serde refuses a `PathBuf` that is not UTF-8.
    pub(crate) plugin: Option<OsString>,
    /// The name of a linked driver.
    pub(crate) linked: Option<String>,
    /// `NAME[:INDEX]`.
    pub(crate) device: Option<String>,
    /// The vendor's own settings.
    pub(crate) options: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request<'a> {
    Open(Target),
    Run(Cow<'a, Case>, u32),
    Check(Scenario),
    Routes,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Reply {
    Opened(Box<Description>),
    /// Each different outcome: one for a case with no threads, and none for a scenario.
    Done(Vec<Observation>),
    Routes(Routes),
    Declined(String),
    /// The device has too little memory for it.
    Exhausted(String),
    Failed(String),
    /// The process died, or was stopped if it `hung`.
    Lost {
        reason: String,
        hung: bool,
    },
}

/// For each operator, the name of its route in each of the device's dtypes that it takes.
pub(crate) type Routes = Vec<(String, Vec<Option<String>>)>;

/// An open device in this process.
pub(crate) struct Session {
    runtime: Runtime,
    plugin: Plugin,
    /// The first runs every case, and the others are for threads.
    devices: Vec<Device>,
    /// The host's own, which only finds routes. It stays open so that all devices close together.
    routing: Option<opdock::Device>,
}

impl Session {
    fn open(target: &Target, table: Option<&Table>) -> Result<Self> {
        let mut settings = target.options.iter();
        let builder = Runtime::builder().certificates(opdock::Certificates::Ignore);
        let builder = settings.try_fold(builder, |it, (key, value)| it.option(key, value));
        let runtime = builder?.build();
        let device =
            target.device.as_deref().map(|device| device.split_once(':').unwrap_or((device, "0")));
        let plugin = match (&target.plugin, &target.linked) {
            (Some(path), _) => runtime.load(path)?,
            (_, Some(name)) => {
                let plugin = table.map(|table| runtime.register(table)).transpose()?;
                plugin
                    .filter(|plugin| plugin.name() == name)
                    .context("a linked driver must be the first that its test certifies")?
            }
            _ => runtime.device(target.device.as_deref().unwrap_or("cpu"))?.plugin().clone(),
        };
        let (name, index) = device.unwrap_or((plugin.name(), "0"));
        ensure!(name == plugin.name(), "the driver is named {:?}, not {name:?}", plugin.name());
        let index = index.parse().map_err(|_| anyhow!("{index:?} is not a device's index"))?;
        let mut options = Options::default();
        options.vendor.clone_from(&target.options);
        let devices = vec![Device::open(testing::driver(&plugin), index, options)?];
        testing::check_constraints(&plugin, &devices[0].driver)?;
        Ok(Self { runtime, plugin, devices, routing: None })
    }

    fn run(&mut self, case: &Case, variant: u32) -> Result<Attempt<Vec<Observation>>> {
        if let Some(large) = &case.large {
            return repeat::observe(case, large, &self.devices[0], variant);
        } else if case.threads == 0 {
            return Ok(observe(case, &self.devices[0], variant, 0)?.map(|one| vec![one]));
        }
        while self.devices.len() < case.threads {
            self.devices.push(self.devices[0].reopen()?);
        }
        let start = &Barrier::new(case.threads);
        let outcomes = std::thread::scope(|scope| {
            let threads = self.devices[..case.threads].iter().enumerate().map(|(first, device)| {
                scope.spawn(move || {
                    start.wait();
                    (0..REPEATS)
                        .map(|_| observe(case, device, variant, first))
                        .collect::<Result<Vec<_>>>()
                })
            });
            let threads: Vec<_> = threads.collect();
            let outcomes = threads
                .into_iter()
                .map(|thread| thread.join().map_err(|_| anyhow!("a thread panicked"))?);
            outcomes.collect::<Result<Vec<_>>>()
        })?;
        let mut different = Vec::new();
        for outcome in outcomes.into_iter().flatten() {
            match outcome {
                Ok(observation) if different.contains(&observation) => {}
                Ok(observation) => different.push(observation),
                Err(declined) => return Ok(Err(declined)),
            }
        }
        Ok(Ok(different))
    }

    fn routes(&mut self) -> Result<Routes> {
        let opened = self.runtime.open(&self.plugin, self.devices[0].driver.index())?;
        let device = self.routing.insert(opened);
        let rows = Operator::all().zip(device.routes(Operator::all(), &device.info().dtypes)?);
        let named = |routes: Vec<Option<opdock::Route>>| {
            routes.iter().map(|route| route.map(|route| route.to_string())).collect()
        };
        Ok(rows.map(|(operator, routes)| (operator.name().to_owned(), named(routes))).collect())
    }
}

/// Answers one request.
fn answer(session: &mut Option<Session>, table: Option<&Table>, request: &Request<'_>) -> Reply {
    let mut attempt = || {
        if let Request::Open(target) = request {
            let opened = session.insert(Session::open(target, table)?);
            return Ok(Reply::Opened(Box::new(Description::of(&opened.devices[0].driver)?)));
        }
        let session = session.as_mut().context("no device is open")?;
        if session.devices.iter().any(|device| device.driver.check_alive().is_err()) {
            session.devices = vec![session.devices[0].reopen()?];
        }
        match request {
            Request::Run(case, variant) => {
                Ok(session.run(case, *variant)?.map_or_else(Reply::Declined, Reply::Done))
            }
            Request::Check(scenario) => scenario
                .run(&session.devices[0])
                .map(|attempt| attempt.map_or_else(Reply::Declined, |()| Reply::Done(Vec::new()))),
            _ => session.routes().map(Reply::Routes),
        }
    };
    attempt().unwrap_or_else(|error: anyhow::Error| {
        // A failure of queued work belongs to this request, and not to the next.
        session
            .iter()
            .flat_map(|session| &session.devices)
            .for_each(|device| _ = device.synchronize());
        match error.downcast_ref() {
            Some(Error::OutOfMemory { .. }) => Reply::Exhausted(format!("{error:#}")),
            _ => Reply::Failed(format!("{error:#}")),
        }
    })
}

/// How to reach a driver.
#[derive(Clone)]
pub(crate) struct Access {
    pub(crate) target: Target,
    pub(crate) table: Option<Table>,
    pub(crate) in_process: bool,
    pub(crate) timeout: Duration,
    /// The arguments with which this program comes to the suite again.
    pub(crate) arguments: Vec<OsString>,
}

/// A driver, in a child process that is replaced whenever it dies, or else in this one.
pub(crate) struct Worker<'a> {
    access: &'a Access,
    child: Option<Child>,
    session: Option<Session>,
}

impl<'a> Worker<'a> {
    pub(crate) fn new(access: &'a Access) -> Self {
        Self { access, child: None, session: None }
    }

    /// Opens the device anew, so that the driver remembers no earlier case.
    pub(crate) fn restart(&mut self) -> Result<Description> {
        (self.child, self.session) = (None, None);
        if !self.access.in_process {
            self.child = Some(Child::spawn(self.access).context("cannot start a child process")?);
        }
        match self.send(&Request::Open(self.access.target.clone()), Duration::ZERO) {
            Reply::Opened(description) => Ok(*description),
            Reply::Failed(reason) | Reply::Exhausted(reason) => Err(anyhow!(reason)),
            Reply::Lost { reason, .. } => Err(anyhow!("while the device was opened, {reason}")),
            _ => Err(anyhow!("the child process is out of step")),
        }
    }

    /// It is an error if the device cannot be opened.
    pub(crate) fn ask(&mut self, request: &Request<'_>) -> Result<Reply> {
        self.ask_patiently(request, Duration::ZERO)
    }

    /// As [`ask`](Self::ask), with `extra` added to the timeout for this one request.
    pub(crate) fn ask_patiently(
        &mut self,
        request: &Request<'_>,
        extra: Duration,
    ) -> Result<Reply> {
        if self.child.is_none() && self.session.is_none() {
            self.restart()?;
        }
        Ok(self.send(request, extra))
    }

    pub(crate) fn timeout(&self) -> Duration {
        self.access.timeout
    }

    /// Closes the device, and says what went wrong in that, if anything did.
    pub(crate) fn close(mut self) -> Option<String> {
        self.child.take()?.close(self.access.timeout)
    }

    fn send(&mut self, request: &Request<'_>, extra: Duration) -> Reply {
        let Some(child) = &mut self.child else {
            return answer(&mut self.session, self.access.table.as_ref(), request);
        };
        let reply = child.ask(request, self.access.timeout.saturating_add(extra));
        if matches!(reply, Reply::Lost { .. }) {
            self.child = None;
        }
        reply
    }
}
