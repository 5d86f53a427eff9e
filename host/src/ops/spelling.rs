//! Suggestions for a name that is not known.

/// How alike two names are, from 0 to 1, if one is suggested for the other.
const ALIKE: f64 = 0.6;
const SUGGESTIONS: usize = 5;

/// A few of the known names that are spelled like `name`, the nearest first.
pub(crate) fn alike<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
    let scored = known.into_iter().map(|it| (strsim::sorensen_dice(name, it), it));
    let mut scored = Vec::from_iter(scored.filter(|&(score, _)| score >= ALIKE));
    scored.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
    scored.dedup();
    scored.into_iter().take(SUGGESTIONS).map(|(_, name)| name).collect()
}

/// The other overloads of an operator's name if it has any, and else those of names like it.
pub(crate) fn neighbours(name: &str, known: &[&'static str]) -> Vec<&'static str> {
    let overloads = |family| known.iter().copied().filter(move |it| without_overload(it) == family);
    let family = without_overload(name.strip_prefix("aten::").unwrap_or(name));
    match Vec::from_iter(overloads(family)) {
        own if !own.is_empty() => own,
        _ => {
            let families = alike(family, known.iter().map(|it| without_overload(it)));
            families.into_iter().flat_map(overloads).take(SUGGESTIONS).collect()
        }
    }
}

/// `add`, of `add.Tensor`.
pub fn without_overload(name: &str) -> &str {
    name.split_once('.').map_or(name, |(name, _)| name)
}
