//! A device's statistics.

/// What a device has done since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Programs, kernels and device copies that the driver ran.
    pub launches: u64,
    /// Calls that the driver declined.
    pub declined: u64,
    /// Round trips on the host route.
    pub host_trips: u64,
    /// Reads of sizes, flags and step counts by operators.
    pub small_reads: u64,
    /// Bytes written from the host's memory.
    pub bytes_uploaded: u64,
    /// Bytes read into the host's memory.
    pub bytes_downloaded: u64,
    /// Buffers that the driver allocated, since the pool had none.
    pub allocations: u64,
    /// Bytes that tensors hold now.
    pub bytes_in_use: usize,
    /// The most that they have held.
    pub peak_bytes_in_use: usize,
    /// Bytes in unused buffers, with those that the host route keeps in the host's memory.
    pub bytes_pooled: usize,
}
