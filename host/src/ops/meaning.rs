//! An operator in words.

use super::Operator;

/// The words in the entry of that overload, or else in the first entry of that name that has any.
fn written(name: &str, overload: &str) -> Option<&'static str> {
    let overloads = || Operator::all().filter(|operator| operator.schema.split_name().0 == name);
    let exact = overloads().filter(|operator| operator.schema.split_name().1 == overload);
    exact.chain(overloads()).find_map(|operator| operator.words)
}

/// Those words, or else what follows from the operator that this one is a form of.
fn words(name: &str, overload: &str) -> Option<String> {
    if let Some(words) = written(name, overload) {
        Some(words.into())
    } else if let Some(plain) = name.strip_prefix("_foreach_") {
        let list = "This form does so for each entry of its lists, in order.";
        words(plain, overload).map(|words| format!("{words} {list}"))
    } else if let Some(plain) = name.strip_suffix('_') {
        let in_place = "The trailing underscore means that the result overwrites self.";
        words(plain, overload).map(|words| format!("{words} {in_place}"))
    } else {
        let forward = name.strip_suffix("_backward")?;
        let backward = "from the gradient of its result, it gives those of its inputs";
        words(forward, overload)
            .map(|words| format!("The backward pass of {forward}: {backward}. Forward: {words}"))
    }
}

impl Operator {
    /// What it means, in a sentence or a few. A custom operator has none.
    pub(crate) fn meaning(&self) -> Option<String> {
        let (name, overload) = self.schema.split_name();
        words(name, overload)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_built_in_operator_has_a_meaning() {
        let silent = Operator::all().filter(|operator| operator.meaning().is_none());
        let silent: Vec<_> = silent.map(Operator::name).collect();
        assert!(
            silent.is_empty(),
            "add `.means(\"One sentence.\")` to the entries of {silent:?}; \
             it serves all overloads and the in-place, _foreach_ and _backward forms"
        );
    }

    #[test]
    fn every_meaning_is_a_sentence() {
        for words in Operator::all().filter_map(|operator| operator.words) {
            assert!(words.starts_with(char::is_uppercase) && words.ends_with('.'), "{words}");
        }
    }

    #[test]
    fn derived_forms_build_on_the_plain_operator() {
        let meaning = |name| Operator::named(name).unwrap().meaning().unwrap();
        assert!(meaning("_foreach_add_.List").starts_with(&meaning("add_.Tensor")));
        assert!(meaning("add_.Tensor").starts_with(&meaning("add.Scalar")));
        assert!(meaning("gelu_backward").ends_with(&meaning("gelu")));
        assert!(meaning("div_.Tensor_mode").contains("rounding_mode"));
    }
}
