//! A report for a CI server.

use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::{Report, name};

impl Report {
    /// JUnit XML, with a test for each claim. An untested kernel is a skipped one.
    pub fn to_junit(&self) -> String {
        let mut report = quick_junit::Report::new(self.certificate.subject.driver.as_str());
        let date = self.certificate.date.as_deref().unwrap_or_default();
        for claims in self.by_kernel() {
            let mut suite = TestSuite::new(claims[0].kernel.as_str());
            suite.add_property(("date", date));
            for claim in claims {
                let mut status = TestCaseStatus::success();
                if !claim.holds() {
                    status = TestCaseStatus::non_success(NonSuccessKind::Failure);
                    status.set_message(claim.fault.as_deref().unwrap_or_default());
                    status.set_description(
                        self.failure_of(claim).map_or("", |failure| &failure.replay),
                    );
                }
                let mut test = TestCase::new(name(claim), status);
                test.set_classname(claim.kernel.as_str());
                test.set_system_out(format!(
                    "{} passed, {} failed, {} declined; the largest that passed: {}",
                    claim.passed,
                    claim.failed,
                    claim.declined,
                    claim.largest.as_deref().unwrap_or("none")
                ));
                suite.add_test_case(test);
            }
            report.add_test_suite(suite);
        }
        for kernel in &self.certificate.untested {
            let mut suite = TestSuite::new(kernel.as_str());
            suite.add_test_case(TestCase::new(kernel.as_str(), TestCaseStatus::skipped()));
            report.add_test_suite(suite);
        }
        report.to_string().expect("XML can be written to a string")
    }
}
