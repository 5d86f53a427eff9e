//! Order, threads and failure. The double runs nothing until it is waited for, and aborts if a
//! handle outlives its context. Copies and cuBLAS stand in for kernels, so none of this compiles.

use cudarc::driver::result::{ctx, primary_ctx};
use cudarc::driver::sys::{self, CUresult};
use opdock::{DType, Error, PinnedBuffer, Runtime, Tensor};

use crate::machine::{DOUBLE, Machine, calls, fail_next_work};
use crate::{gpu, matmul, runtime, vector};

#[test]
fn an_upload_has_read_its_source_when_it_returns() {
    DOUBLE.run(|| {
        let device = gpu();
        // Either side of a segment, and enough of them to lap the ring.
        let sizes = [1, 255, 257, 4 << 20, (4 << 20) + 1, 999_999].repeat(4);
        let mut source = vec![0; 5 << 20];
        let mut upload = |(value, &bytes): (u8, &usize)| {
            source.fill(value);
            Tensor::from_slice(&device, &source[..bytes], &[bytes as i64]).unwrap()
        };
        let mut tensors: Vec<_> = (1..).zip(&sizes).map(&mut upload).collect();
        tensors.extend((25..).zip(&[999_999; 9]).map(upload));
        for (value, tensor) in (1..).zip(tensors) {
            assert!(tensor.to_bytes().unwrap().iter().all(|&byte| byte == value), "upload {value}");
        }
    });
}

#[test]
fn uploads_and_copies_do_not_wait() {
    DOUBLE.run(|| {
        let device = gpu();
        let copy = vector(&device, &[1.0, 2.0]).duplicate().unwrap();
        let _large = vector(&device, &vec![1.0; 5 << 20]);
        assert_eq!([c"cuStreamSynchronize", c"cuEventSynchronize"].map(calls), [0, 0]);
        assert_eq!(copy.to_vec::<f32>().unwrap(), [1.0, 2.0]);
    });
}

#[test]
fn memory_can_be_freed_with_work_in_flight_and_waits_only_with_no_pool() {
    for (gpus, free, waits) in [("90", c"cuMemFreeAsync", 0), ("75", c"cuMemFree_v2", 1)] {
        Machine { gpus, ..DOUBLE }.run(|| {
            let device = gpu();
            let large = vector(&device, &[7.0; 8]).to_bytes().unwrap().repeat(1 << 18);
            let large = Tensor::from_bytes(&device, &large, &[1 << 21], DType::F32).unwrap();
            let copy = large.narrow(0, 5, 2).unwrap().duplicate().unwrap();
            let earlier = calls(c"cuStreamSynchronize");
            drop(large);
            device.empty_pool();
            assert_eq!([free, c"cuStreamSynchronize"].map(calls), [1, earlier + waits]);
            assert_eq!(copy.to_vec::<f32>().unwrap(), [7.0, 7.0]);
        });
    }
}

#[test]
fn too_much_memory_is_refused_and_the_device_carries_on() {
    DOUBLE.run(|| {
        let device = gpu();
        let allocate = || {
            Tensor::empty(&device, &[41 << 30], DType::U8)
                .and_then(|tensor| tensor.select(0, 0)?.item().map(|_| tensor))
        };
        let first = allocate().unwrap();
        assert!(matches!(allocate(), Err(Error::OutOfMemory { .. })));
        drop(first);
        allocate().unwrap();
    });
}

#[test]
fn any_thread_can_use_any_gpu_and_keeps_its_own_context() {
    Machine { gpus: "80 90 90", ..DOUBLE }.run(|| {
        let runtime = runtime(Runtime::builder());
        let [first, second] = ["cuda:0", "cuda:1"].map(|name| runtime.device(name).unwrap());
        let tensor = vector(&first, &[1.0, 2.0]);
        let moved = std::thread::spawn(move || {
            // SAFETY: the double has a third GPU, whose context stays retained.
            let own = unsafe { primary_ctx::retain(2) }.unwrap();
            // SAFETY: as above.
            unsafe { sys::cuCtxPushCurrent_v2(own) }.result().unwrap();
            let moved = tensor.duplicate().unwrap().to_device(&second).unwrap();
            assert_eq!(ctx::get_current().unwrap(), Some(own));
            moved
        });
        assert_eq!(moved.join().unwrap().to_vec::<f32>().unwrap(), [1.0, 2.0]);
        assert_eq!(ctx::get_current().unwrap(), None);
    });
}

#[test]
fn a_failure_surfaces_at_the_next_synchronization_even_if_a_free_met_it() {
    for frees in [false, true] {
        Machine { gpus: "75", ..DOUBLE }.run(|| {
            let device = gpu();
            let source = vector(&device, &[1.0]);
            let large = Tensor::from_bytes(&device, &vec![0; 8 << 20], &[8 << 20], DType::U8);
            device.synchronize().unwrap();
            fail_next_work(CUresult::CUDA_ERROR_UNKNOWN);
            let spoiled = source.duplicate().unwrap();
            if frees {
                drop(large.unwrap());
                device.empty_pool();
            }
            let error = device.synchronize().unwrap_err();
            assert!(matches!(error, Error::Driver { .. }), "{error}");
            assert!(error.to_string().contains("CUDA_ERROR_UNKNOWN"), "{error}");
            assert!(spoiled.to_vec::<f32>().is_err());
            assert_eq!(source.duplicate().unwrap().to_vec::<f32>().unwrap(), [1.0]);
        });
    }
}

#[test]
fn a_sticky_error_loses_the_device_until_its_context_is_gone() {
    DOUBLE.run(|| {
        let runtime = runtime(Runtime::builder());
        let device = runtime.device("cuda").unwrap();
        fail_next_work(CUresult::CUDA_ERROR_ILLEGAL_ADDRESS);
        let tensor = vector(&device, &[1.0]).duplicate().unwrap();
        assert!(matches!(tensor.to_vec::<f32>(), Err(Error::DeviceLost { .. })));

        let refusal = runtime.device("cuda").unwrap_err().to_string();
        assert!(refusal.contains("CUDA_ERROR_ILLEGAL_ADDRESS"), "{refusal}");
        drop((tensor, device));
        let reopened = runtime.device("cuda").unwrap();
        assert_eq!(vector(&reopened, &[2.0]).to_vec::<f32>().unwrap(), [2.0]);
    });
}

#[test]
fn an_event_waits_for_a_pinned_copy_and_for_no_later_work() {
    DOUBLE.run(|| {
        let device = gpu();
        let free = device.free_memory().unwrap().unwrap();
        let (tensor, mut pinned) =
            (vector(&device, &[3.0; 4]), PinnedBuffer::new(&device, 16).unwrap());
        tensor.copy_to_pinned(&mut pinned, 0).unwrap();
        let _later = tensor.duplicate().unwrap();
        assert_eq!(pinned.as_mut_slice::<f32>().unwrap(), [3.0; 4]);
        assert_eq!([c"cuStreamSynchronize", c"cuEventSynchronize"].map(calls), [0, 1]);
        assert!(device.free_memory().unwrap().unwrap() < free);
    });
}

#[test]
fn events_time_each_command_only_when_profiling() {
    DOUBLE.run(|| {
        for (builder, events) in [(Runtime::builder(), 0), (Runtime::builder().profiling(), 2)] {
            let device = runtime(builder).device("cuda").unwrap();
            let matrix = vector(&device, &[1.0; 256]).view(&[1, 16, 16]).unwrap();
            let _product = matmul(&matrix, &matrix).unwrap();
            let timed = device.busy_time().unwrap().is_some_and(|time| !time.is_zero());
            assert_eq!((timed, calls(c"cuEventRecord")), (events > 0, events));
        }
    });
}
