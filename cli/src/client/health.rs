//! What a status cannot show, since only a sweep renews it: whether sweeps still run, and whether
//! the documents are public now.

use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use keywell_model::Problem;
use keywell_model::stack::StageName;
use keywell_model::state::{Condition, ConditionType, Status};
use keywell_shared::io::http::Http;
use keywell_shared::io::issuer;
use strum::VariantArray;
use tokio::time::timeout;

use super::stack::Stack;
use crate::base::Sweeps;

const PATIENCE: Duration = Duration::from_secs(5);

impl Stack {
    pub async fn sweeps(&self) -> Sweeps {
        let read = async |&stage: &StageName| {
            let record = self.read(&stage.sweep_key()).await;
            // The next sweep replaces a damaged one.
            (stage, record.map(|object| serde_json::from_slice(&object?.body).ok()))
        };
        let last = join_all(StageName::VARIANTS.iter().map(read)).await;
        Sweeps { last, schedule: self.schedule.clone() }
    }
}

/// Makes `Published` false if a verifier would get no keys now. No answer at all may be this
/// machine's fault.
pub async fn check_served(http: &Http, status: &mut Status, now: Timestamp) {
    let published =
        status.conditions.iter_mut().find(|it| it.kind == ConditionType::Published && it.status);
    if let Some((published, url)) = published.zip(status.url.as_deref())
        && let Ok(Err(problem)) = timeout(PATIENCE, issuer::probe(http, url)).await
        && problem.reason.may_be_propagation()
    {
        let Problem { reason, message, hint } = problem.about("since the last sweep");
        let (reason, hint, kind) = (reason.to_string(), Some(hint), published.kind);
        *published =
            Condition { kind, status: false, reason, message, hint, last_transition_time: now };
        status.ready = false;
    }
}
