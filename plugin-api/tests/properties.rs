//! Declarations cross the ABI as key-value lists, whose reader skips what it does not know.

use std::ffi::CStr;

use opdock_plugin::abi::{OpdockProperty, OpdockValue};
use opdock_plugin::program::Opcode;
use opdock_plugin::{
    Constraint, DType, DeviceInfo, Extents, KernelInfo, Options, ProgramInfo, Properties, Type,
};

fn read(entries: &[OpdockProperty]) -> Properties {
    // SAFETY: every entry here points to literals or to locals of its test.
    unsafe { Properties::from_raw(entries.as_ptr(), entries.len()) }
}

fn entry(key: &CStr, value: OpdockValue) -> OpdockProperty {
    OpdockProperty { key: key.as_ptr(), value }
}

/// Sends a declaration across the ABI, under exactly those keys, which a driver in C spells out.
macro_rules! assert_round_trip {
    ($type:ident, $declared:expr, $keys:literal) => {{
        let declared = $declared;
        declared.to_properties().with_raw(|entries| {
            assert_eq!($type::from_properties(&read(entries)), declared);
            // SAFETY: each key is NUL-terminated, and lives while the list is lent.
            let keys = entries.iter().map(|entry| unsafe { CStr::from_ptr(entry.key) });
            assert_eq!(keys.map(CStr::to_string_lossy).collect::<Vec<_>>().join(" "), $keys);
        });
    }};
}

#[test]
fn every_field_round_trips_under_its_key() {
    assert_round_trip!(
        Options,
        Options::default().threads(3).cache_folder("/var/cache/é").profiling(),
        "threads cache_folder profiling"
    );
    assert_round_trip!(
        DeviceInfo,
        DeviceInfo::new("a chip\0with a NUL")
            .runtime_version("2.1")
            .memory(1 << 40)
            .max_allocation(1 << 33)
            .block_bytes(1 << 22)
            .dtypes(&[DType::F16, DType::Bool])
            .compute_types(&[Type::U32])
            .flushes_subnormals()
            .is_cpu()
            .unavailable("no firmware"),
        "description runtime_version memory max_allocation block_bytes dtypes compute_types \
         flushes_subnormals is_cpu unavailable"
    );
    assert_round_trip!(
        KernelInfo,
        KernelInfo::new("mul", &[DType::F32])
            .strided()
            .alignment(64)
            .max_rank(4)
            .in_place()
            .immediates()
            .variants(&["tiled", ""])
            .reduced_precision()
            .constraints(&[Constraint::on(1, -1).multiple_of(8).at_least(16).at_most(99)]),
        "name dtypes strided alignment max_rank in_place immediates variants reduced_precision \
         constraints"
    );
    assert_round_trip!(
        ProgramInfo,
        ProgramInfo::new(Opcode::ALL)
            .reductions()
            .max_rank(2)
            .max_operands(4)
            .max_instructions(8)
            .variants(&["wide"])
            .reduced_precision()
            .never_contracts(),
        "opcodes reductions max_rank max_operands max_instructions variants reduced_precision \
         never_contracts"
    );
}

#[test]
fn a_missing_key_takes_its_default() {
    // SAFETY: an empty list may be null.
    let nothing = unsafe { Properties::from_raw(std::ptr::null(), 0) };
    let (device, kernel) =
        (DeviceInfo::from_properties(&nothing), KernelInfo::from_properties(&nothing));
    assert_eq!((device.dtypes.len(), device.compute_types.len(), device.memory), (10, 7, None));
    assert_eq!((kernel.alignment, kernel.max_rank), (1, 16));
    assert!(!kernel.strided && !kernel.in_place && !kernel.immediates);
}

#[test]
fn unknown_keys_codes_and_tags_are_ignored() {
    let dtypes = [9, 99, -1, (1 << 32) + 10, 7];
    let properties = read(&[
        entry(c"warp_size", OpdockValue::integer(32)),
        entry(c"name", OpdockValue::text("mul")),
        entry(c"dtypes", OpdockValue::integers(&dtypes)),
        entry(c"strided", OpdockValue { tag: 99, ..OpdockValue::flag(true) }),
        OpdockProperty { key: std::ptr::null(), value: OpdockValue::flag(true) },
    ]);
    let expected = KernelInfo::new("mul", &[DType::F32, DType::F16]);
    assert_eq!(KernelInfo::from_properties(&properties), expected);

    let properties = read(&[entry(c"opcodes", OpdockValue::integers(&[16, 1000, 18]))]);
    assert_eq!(ProgramInfo::from_properties(&properties).opcodes, [Opcode::Add, Opcode::Mul]);
}

#[test]
fn a_value_of_the_wrong_kind_leaves_the_default() {
    let variants = [OpdockValue::text("tiled"), OpdockValue::integer(2)];
    let properties = read(&[
        entry(c"alignment", OpdockValue::text("64")),
        entry(c"max_rank", OpdockValue::integer(-1)),
        entry(c"variants", OpdockValue::list(&variants)),
    ]);
    assert_eq!(KernelInfo::from_properties(&properties), KernelInfo::default());
}

#[test]
fn a_vendors_options_travel_under_their_own_keys() {
    let mut options = Options::default();
    options.vendor.extend([("acme.clock".into(), "900".into()), ("acme.fan".into(), "é".into())]);
    assert_round_trip!(Options, options.clone(), "profiling acme.clock acme.fan");
    assert_eq!(options.parse::<u32>("acme.clock").unwrap(), Some(900));
    assert_eq!(options.parse::<u32>("acme.voltage").unwrap(), None);
    let error = options.parse::<u32>("acme.fan").unwrap_err().to_string();
    assert!(error.contains("acme.fan") && error.contains("invalid digit"), "{error}");
}

#[test]
fn a_malformed_constraint_has_its_cause() {
    let declared = |value| Constraint::declared_in(&read(&[entry(c"constraints", value)]));
    let sound = declared(OpdockValue::integers(&[0, 2, 64, 0, 0])).unwrap();
    assert_eq!(sound, [Constraint::on(0, 2).multiple_of(64).at_least(0)]);
    let malformed: [(&[i64], &str); 9] = [
        (&[0, 2, 64, 1], "4 integers"),
        (&[-1, 2, 64, 1, 0], "negative argument"),
        (&[0, 16, 64, 1, 0], "dimension"),
        (&[0, i64::MIN, 64, 1, 0], "dimension"),
        (&[0, 2, 0, 1, 0], "multiple"),
        (&[0, 2, 1, -1, 0], "least"),
        (&[0, 2, 64, 65, 127], "no extent"),
        (&[0, 2, 1, 1, -1], "no extent"),
        (&[0, 2, 2, i64::MAX, 0], "no extent"),
    ];
    for (integers, cause) in malformed {
        let error = declared(OpdockValue::integers(integers)).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
    let nested = [OpdockValue::integers(&[0, 2, 64, 1, 0])];
    assert!(declared(OpdockValue::list(&nested)).unwrap_err().contains("not a list of integers"));
    let nothing = KernelInfo::default().constraints(&[Constraint::on(0, 0).at_most(0)]);
    assert!(Constraint::declared_in(&nothing.to_properties()).unwrap_err().contains("no extent"));
}

#[test]
fn extents_round_and_intersect() {
    let tiles = Constraint::on(0, -1).multiple_of(8).at_least(20).at_most(45);
    let taken = (0..60).filter(|&extent| tiles.admits(&[3, extent]));
    assert_eq!(Vec::from_iter(taken), [24, 32, 40]);
    assert!(!tiles.admits(&[]) && Constraint::on(0, 5).at_most(1).admits(&[9]));
    let tiles = tiles.extents;
    assert_eq!([1, 25, 41].map(|extent| tiles.round_up(extent)), [Some(24), Some(32), None]);
    assert_eq!((tiles.last(), Extents::ANY.last()), (Some(40), None));
    let with = |multiple| tiles.intersection(&Constraint::on(0, 0).multiple_of(multiple).extents);
    assert_eq!((with(12).and_then(|both| both.last()), with(7)), (Some(24), None));
}
