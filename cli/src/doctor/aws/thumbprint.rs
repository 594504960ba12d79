//! For an issuer under a CA that is not public, STS goes by the provider's thumbprints.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

use crate::doctor::check::Check;
use crate::doctor::difference::quote_all;

const NAME: &str = "thumbprint";

/// `chain` is what the key set's server sends, its own certificate first. Empty if its CA is public.
pub(super) fn judge(listed: &[String], chain: &[impl AsRef<[u8]>]) -> Option<Check> {
    let served = Vec::from_iter(chain.iter().map(|it| thumbprint(it.as_ref())));
    let top = served.last()?;
    let fix = format!(
        "aws iam update-open-id-connect-provider-thumbprint --thumbprint-list {top} --open-id-connect-provider-arn ARN"
    );
    let matched =
        served.iter().rposition(|it| listed.iter().any(|own| own.eq_ignore_ascii_case(it)));
    Some(match matched {
        None => {
            let message = format!(
                "the issuer's CA is not a public one, and the provider's thumbprints ({}) fit no certificate that it serves",
                quote_all(listed)
            );
            Check::fail(NAME, message, format!("set the topmost one's: {fix}"))
        }
        Some(0) => {
            let message = "the provider has the thumbprint of the server's own certificate, so its renewal will break every exchange";
            let hint = match served.len() {
                1 => "have the server send its CA's certificate too, and set that one's".to_owned(),
                _ => format!("set its CA's: {fix}"),
            };
            Check::warn(NAME, message, hint)
        }
        Some(_) => Check::pass(NAME, "the provider has that of the issuer's private CA"),
    })
}

fn thumbprint(der: &[u8]) -> String {
    hex::encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, der))
}
