//! Who can get in, as what, with which rights. It only reads, and then judges plain values.

mod findings;
mod issuer;

use keywell_model::event::{Survey, Trust, concerns};
use keywell_model::{Name, Problem, pattern};
use serde::Serialize;

pub use self::findings::{Finding, Severity, judge};
pub use self::issuer::probe_all;

/// All that was read.
#[derive(Debug, Default)]
pub struct Inventory {
    pub trusts: Vec<Entry>,
    pub providers: Vec<Provider>,
    /// What could not be read, and so is not known to be sound.
    pub unread: Vec<Problem>,
}

impl Inventory {
    /// Keeps only what is for `issuer`, if one is given.
    pub fn add(&mut self, connection: &Name, survey: Survey, issuer: Option<&str>) {
        let Survey { mut trusts, mut providers, unread } = survey;
        trusts.retain(|it| concerns(&it.issuer, issuer));
        providers.retain(|_, url| concerns(url, issuer));
        self.trusts.extend(
            trusts.into_iter().map(|trust| Entry { connection: connection.clone(), trust }),
        );
        self.providers.extend(providers.into_iter().map(|(arn, issuer)| Provider {
            arn,
            issuer,
            absence: None,
        }));
        self.unread.extend(unread.into_iter().map(|problem| problem.about(connection)));
    }
}

/// One way in, at one connection.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Entry {
    pub connection: Name,
    #[serde(flatten)]
    pub trust: Trust,
}

impl Entry {
    /// Whether a token that fits one of these patterns may fit it too.
    pub fn may_admit(&self, subjects: &[String]) -> bool {
        let fits = |own: &String| subjects.iter().any(|it| pattern::overlaps(own, it));
        self.trust.claims.get("sub").is_none_or(|own| own.iter().any(fits))
    }
}

/// An IAM OIDC provider.
#[derive(Debug, Clone)]
pub struct Provider {
    arn: String,
    issuer: String,
    /// `None` if it was served, or not asked for.
    absence: Option<issuer::Absence>,
}
