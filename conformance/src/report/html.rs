//! A report as one page, with no script and nothing to fetch.

use maud::{DOCTYPE, Markup, PreEscaped, html};
use opdock::DType;
use opdock::certificate::{Certificate, Claim};

use super::{Report, name};

const STYLE: &str = include_str!("page.css");
/// The right end of the plot, in ULP.
const PLOTTED_ULPS: f64 = 64.0;

/// Where an error lies along the plot, whose scale is logarithmic from 1 ULP on.
fn along(ulps: f64) -> String {
    let steps = |ulps: f64| if ulps < 1.0 { ulps } else { 1.0 + ulps.log2() };
    format!("{:.1}%", 100.0 * steps(ulps.min(PLOTTED_ULPS)) / steps(PLOTTED_ULPS))
}

impl Report {
    /// A self-contained page: the verdict, the claims, their errors, and each operator's route.
    pub fn to_html(&self) -> String {
        let Certificate { subject, shortfalls, .. } = &self.certificate;
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                    title { (subject.driver) ": " (self.verdict()) }
                    style { (PreEscaped(STYLE)) }
                }
                body {
                    h1 { (subject.driver) " " (subject.driver_version) }
                    p.verdict.passed[self.passed()].failed[!self.passed()] { (self.verdict()) }
                    p { (self.meaning()) }
                    @if !shortfalls.is_empty() { ul { @for shortfall in shortfalls { li { (shortfall) } } } }
                    (self.facts()) (self.faults()) (self.claims()) (self.sizes()) (self.errors()) (self.operators())
                }
            }
        };
        page.into_string()
    }

    fn facts(&self) -> Markup {
        let Certificate {
            subject,
            suite,
            date,
            seed,
            thorough,
            every,
            reduced_precision,
            untested,
            ..
        } = &self.certificate;
        html! {
            dl {
                @if let Some(date) = date { dt { "Date" } dd { (date) } }
                dt { "Device" } dd { (subject.index) ": " (subject.description) }
                @if !subject.runtime_version.is_empty() { dt { "Runtime" } dd { (subject.runtime_version) } }
                dt { "SHA-256" } dd { @match &subject.sha256 { Some(hash) => code { (hash) }, None => "none: the driver is linked" } }
                dt { "Suite" } dd {
                    (suite) ", seed " (seed)
                    @if *thorough { ", thorough" }
                    @if *every > 1 { ", one case in " (every) }
                }
                @if let Some(bounds) = reduced_precision { dt { "Reduced precision *" } dd { (bounds) } }
                @if !untested.is_empty() { dt { "Untested kernels" } dd { (untested.join(", ")) } }
            }
        }
    }

    fn faults(&self) -> Markup {
        html! {
            @if !self.passed() {
                h2 { "Failures" }
                @for claim in self.certificate.claims.iter().filter(|claim| !claim.holds()) {
                    p { strong { (name(claim)) } ": " (claim.fault.as_deref().unwrap_or_default()) }
                    @if let Some(failure) = self.failure_of(claim) { pre { (failure.replay) } }
                }
            }
        }
    }

    fn claims(&self) -> Markup {
        let cell = |claim: &Claim, columns: usize| {
            html! {
                td.passed[claim.holds()].failed[!claim.holds()] colspan=(columns) {
                    (claim.passed)
                    @if claim.failed > 0 { br; (claim.failed) " failed" }
                    @if claim.declined > 0 { br; small { (claim.declined) " declined" } }
                }
            }
        };
        html! {
            h2 { "Claims" }
            p {
                "A kernel is one operation that the driver says it can do, and each column is a type of number. "
                "A cell counts the tests that gave the right answer. A declined test is one that the driver "
                "chose not to run, which is allowed: in use, that work is done in another way."
            }
            table {
                thead { tr { th { "kernel" } @for dtype in DType::ALL { th { (dtype) } } th { "variants" } } }
                @for claims in self.by_kernel() {
                    tr {
                        th { (claims[0].kernel) @if claims[0].reduced_precision { " *" } }
                        @if claims[0].dtype.is_none() { (cell(&claims[0], DType::ALL.len())) } @else {
                            @for dtype in DType::ALL {
                                @match claims.iter().find(|claim| claim.dtype.as_deref() == Some(dtype.name())) {
                                    Some(claim) => (cell(claim, 1)),
                                    None => td {},
                                }
                            }
                        }
                        td.words { (claims[0].variants.join(", ")) }
                    }
                }
            }
        }
    }

    fn sizes(&self) -> Markup {
        html! {
            h2 { "Sizes" }
            p { "The largest test that each kernel passed, as the type and shape of its first operands. Larger work is untested." }
            table {
                thead { tr { th { "claim" } th { "largest call" } } }
                @for claim in &self.certificate.claims {
                    @if let Some(largest) = &claim.largest { tr { th { (name(claim)) } td.words { (largest) } } }
                }
            }
        }
    }

    fn errors(&self) -> Markup {
        let inexact: Vec<&Claim> = self
            .certificate
            .claims
            .iter()
            .filter(|claim| claim.worst_ulps > 0.0 || claim.worst_share > 0.0)
            .collect();
        html! {
            h2 { "Errors" }
            p {
                "Computers round, so two right answers may differ slightly, and each test allows for that. "
                "ULP is the largest difference from the reference that was seen, in steps of the last digit: "
                "1 is the least that two numbers can differ. The share is how much of the allowance was used: "
                "anything up to 100% passes. Answers that cancel to almost nothing are left out of the first figure."
            }
            table.plot {
                thead { tr {
                    th { "claim" } th { "ULP" }
                    th.axis { @for tick in [0.0, 1.0, 4.0, 16.0, 64.0] { span style={ "left:" (along(tick)) } { (tick) } } }
                    th { "share" }
                    th.axis { @for tick in [0, 50, 100] { span style={ "left:" (tick) "%" } { (tick) "%" } } }
                } }
                @for claim in inexact {
                    tr {
                        th { (name(claim)) }
                        td { (format!("{:.1}", claim.worst_ulps)) }
                        td.track { div style={ "width:" (along(claim.worst_ulps)) } {} }
                        td { (format!("{:.0}%", 100.0 * claim.worst_share)) }
                        td.track { div style=(format!("width:{:.1}%", 100.0 * claim.worst_share)) {} }
                    }
                }
            }
        }
    }

    fn operators(&self) -> Markup {
        html! {
            @if !self.routes.is_empty() {
                h2 { "Operators" }
                p { "The slowest route that each operator takes, with every claim in use. A blank is a dtype that it refuses." }
                table {
                    thead { tr { th { "operator" } @for dtype in &self.dtypes { th { (dtype) } } } }
                    @for (operator, routes) in &self.routes {
                        tr { th { (operator) } @for route in routes { td class=[route] { (route.as_deref().unwrap_or_default()) } } }
                    }
                }
            }
        }
    }
}
