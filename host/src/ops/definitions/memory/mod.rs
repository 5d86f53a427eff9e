//! Fills, copies, new tensors and views.

mod factories;
mod views;

use crate::ops::batching::{defined, leading};
use crate::ops::foreach::{list_length, sample_shapes};
use crate::ops::pointwise::Entry;
use crate::ops::pointwise::Typing::LikeSelf;
use crate::ops::router;
use crate::ops::sample::values;
use crate::ops::{Args, Bound, OutputMeta, Plan, Sampler, Table, call_on};
use crate::{DType, Device, MemoryFormat, Result, Tensor, Value};

pub(super) fn define(table: &mut Table) {
    Entry::new("fill.Scalar(Tensor self, Scalar value) -> Tensor", LikeSelf, |[_, value], _| value)
        .with_tensor("fill.Tensor", "value")
        .overwriting()
        .means(
            "Sets every element to value. It is how a tensor gets a constant, so zeros, ones, \
             full and many backward passes call it.",
        )
        .enter(table);
    Entry::unary("zero", LikeSelf, |[template], _| template.like(0))
        .overwriting()
        .means("Sets every element to zero.")
        .enter(table);
    let mut copy = Entry::new(
        "copy(Tensor self, Tensor src, bool non_blocking=False) -> Tensor",
        LikeSelf,
        |[_, src, _], _| src,
    )
    .overwriting()
    .means(
        "Gives the elements of src, broadcast to the shape of self and converted to its dtype. \
         Changes of dtype, layout and device all go through it.",
    );
    copy.transfers = true;
    copy.enter(table);

    let clone = "clone(Tensor self, *, MemoryFormat? memory_format=None) -> Tensor";
    table
        .define(clone, plan_clone, |s| Ok(values![sample_any(s)?]), Bound::Exact)
        .means("Copies self into new memory.")
        .batched(&[leading::first]);
    let clones = "_foreach_clone(Tensor[] self, *, MemoryFormat? memory_format=None) -> Tensor[]";
    table
        .define(clones, plan_clones, sample_clones, Bound::Exact)
        .batched(&[defined])
        .spanning_devices();
    let to_copy = "_to_copy(Tensor self, *, ScalarType? dtype=None, Layout? layout=None, Device? device=None, \
                   bool? pin_memory=None, bool non_blocking=False, MemoryFormat? memory_format=None) -> Tensor";
    table
        .define(
            to_copy,
            plan_to_copy,
            |s| Ok(values![sample_any(s)?, s.pick(&[DType::F32, s.dtype])]),
            Bound::Exact,
        )
        .means("Copies self into another dtype, memory format or device.")
        .batched(&[leading::first]);
    factories::define(table);
    views::define(table);
}

/// Plans a new tensor like `template`, which `write` then fills in one step.
pub(super) fn plan_like<'a>(
    template: &'a Tensor,
    dtype: Option<DType>,
    device: Option<&'a Device>,
    format: Option<MemoryFormat>,
    write: impl FnOnce(&Tensor) -> Result<()> + 'a,
) -> Result<Plan<'a>> {
    let layout = template.layout().like(format.unwrap_or(MemoryFormat::Preserve))?;
    Ok(plan_new(
        device.unwrap_or(template.device()),
        layout,
        dtype.unwrap_or(template.dtype()),
        write,
    ))
}

pub(super) fn plan_new<'a>(
    device: &'a Device,
    layout: opdock_base::layout::Layout,
    dtype: DType,
    write: impl FnOnce(&Tensor) -> Result<()> + 'a,
) -> Plan<'a> {
    let plan = Plan::new([OutputMeta::Tensor { layout: layout.clone(), dtype }], move || {
        let tensor = Tensor::allocate(device, layout, dtype)?;
        router::single_step(|| write(&tensor)).map(|()| tensor)
    });
    plan.on(device)
}

fn plan_clone(args: Args<'_>) -> Result<Plan<'_>> {
    let (source, format): (&Tensor, _) = args.unpack()?;
    plan_like(source, None, None, format, |copy| copy.copy_(source))
}

fn plan_to_copy(args: Args<'_>) -> Result<Plan<'_>> {
    let (source, dtype, (), device, (), (), format): (&Tensor, _, _, _, _, _, _) = args.unpack()?;
    plan_like(source, dtype, device, format, |copy| copy.copy_(source))
}

fn plan_clones(args: Args<'_>) -> Result<Plan<'_>> {
    let (sources, format): (Vec<&Tensor>, Option<MemoryFormat>) = args.unpack()?;
    list_length([("self", sources.len())])?;
    let format = format.unwrap_or(MemoryFormat::Preserve);
    let metas = sources.iter().map(|source| {
        Ok(OutputMeta::Tensor { layout: source.layout().like(format)?, dtype: source.dtype() })
    });
    Ok(Plan::new([OutputMeta::List(metas.collect::<Result<_>>()?)], move || {
        let copies = sources
            .iter()
            .map(|source| source.empty_like(source.dtype(), format))
            .collect::<Result<Vec<_>>>()?;
        router::single_step(|| call_on!(args.device, "_foreach_copy_", &copies[..], sources))
            .map(|()| copies)
    }))
}

fn sample_any(s: &mut Sampler<'_>) -> Result<Tensor> {
    let shape = s.shape(0..=4);
    s.tensor(&shape)
}

fn sample_clones(s: &mut Sampler<'_>) -> Result<Vec<Value>> {
    Ok(values![sample_shapes(s).iter().map(|shape| s.tensor(shape)).collect::<Result<Value>>()?])
}
