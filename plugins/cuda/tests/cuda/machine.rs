//! A process that finds only the libraries that a test chooses, whatever this machine has.

use std::cell::Cell;
use std::env;
use std::ffi::{CStr, c_char};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

/// In a child process, which of its test's calls of `run` it is for.
const CHOSEN_RUN: &str = "OPDOCK_TEST_RUN";

#[derive(Clone, Copy)]
pub(crate) enum Library {
    Missing,
    /// The double, in a file whose name has that ending.
    Double(&'static str),
    /// The double as `so.13`, behind a plain `so` that lacks its functions, as an old release does.
    BehindAnOldOne,
    /// Whichever the dynamic loader finds.
    Real,
}

#[derive(Clone, Copy)]
pub(crate) struct Machine {
    pub(crate) cuda: Library,
    pub(crate) nvrtc: Library,
    pub(crate) cublas: Library,
    /// The double's settings.
    pub(crate) gpus: &'static str,
    pub(crate) driver: &'static str,
    pub(crate) toolkit: &'static str,
}

pub(crate) const DOUBLE: Machine = Machine {
    cuda: Library::Double("so.1"),
    nvrtc: Library::Double("so.13"),
    cublas: Library::Double("so.13"),
    gpus: "90",
    driver: "13",
    toolkit: "13",
};

impl Machine {
    /// Runs `body` in a process of its own, by starting the calling test again.
    #[track_caller]
    pub(crate) fn run(self, body: impl FnOnce()) {
        thread_local!(static RUNS: Cell<usize> = const { Cell::new(0) });
        let run = RUNS.replace(RUNS.get() + 1).to_string();
        match env::var(CHOSEN_RUN) {
            Ok(chosen) if chosen == run => {
                body();
                return println!("{CHOSEN_RUN} has ended");
            }
            Ok(_) => return,
            Err(_) => {}
        }
        let folder = tempfile::tempdir().unwrap();
        self.install(folder.path());
        let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let path = [folder.path().into()].into_iter().chain(env::split_paths(&inherited));
        let output = Command::new(env::current_exe().unwrap())
            .args([std::thread::current().name().unwrap(), "--exact", "--include-ignored"])
            .arg("--nocapture")
            .env(CHOSEN_RUN, &run)
            .env("LD_LIBRARY_PATH", env::join_paths(path).unwrap())
            .env("CUDA_DOUBLE_GPUS", self.gpus)
            .env("CUDA_DOUBLE_DRIVER", self.driver)
            .env("CUDA_DOUBLE_TOOLKIT", self.toolkit)
            .env("CUDA_DOUBLE_CACHE", Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda-double"))
            .output()
            .unwrap();
        let [out, err] = [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        let passed = output.status.success() && out.contains(CHOSEN_RUN);
        assert!(passed, "run {run} ended with {}\n{out}{err}", output.status);
        print!("{err}");
    }

    fn install(self, folder: &Path) {
        let double = env::current_exe().unwrap().with_file_name("libopdock_cuda_double.so");
        for (stem, library) in [("cuda", self.cuda), ("nvrtc", self.nvrtc), ("cublas", self.cublas)]
        {
            match library {
                Library::Real => continue,
                Library::Double(end) => symlink(&double, folder.join(format!("lib{stem}.{end}"))),
                Library::BehindAnOldOne => symlink(
                    double.with_file_name("libopdock_cuda.so"),
                    folder.join(format!("lib{stem}.so")),
                )
                .and_then(|()| symlink(&double, folder.join(format!("lib{stem}.so.13")))),
                Library::Missing => Ok(()),
            }
            .unwrap();
            // The loader gives up at an empty file, which so hides an installed library.
            for name in cudarc::get_lib_name_candidates(stem) {
                let _ = std::fs::File::create_new(folder.join(name));
            }
        }
    }
}

/// How often the double's function of that name has been called.
pub(crate) fn calls(function: &CStr) -> usize {
    type Count = unsafe extern "C" fn(*const c_char, *mut usize) -> u32;
    let mut count = 0;
    // SAFETY: that is the signature of the double's function.
    unsafe {
        let library = cudarc::driver::sys::culib();
        library.get::<Count>(c"double_count_calls").unwrap()(function.as_ptr(), &mut count);
    }
    count
}

/// Makes the next `cublasCreate` fail, as it does when memory is short.
pub(crate) fn fail_next_cublas_start() {
    type Fail = unsafe extern "C" fn() -> u32;
    // SAFETY: that is the signature of the double's function.
    unsafe {
        cudarc::driver::sys::culib().get::<Fail>(c"double_fail_next_cublas_start").unwrap()()
    };
}

/// Makes the next queued command of the first GPU fail, when its turn comes.
pub(crate) fn fail_next_work(status: cudarc::driver::sys::CUresult) {
    type Fail = unsafe extern "C" fn(u32) -> u32;
    // SAFETY: that is the signature of the double's function.
    unsafe {
        cudarc::driver::sys::culib().get::<Fail>(c"double_fail_next_work").unwrap()(status as u32);
    }
}
