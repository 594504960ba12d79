//! What a status cannot show, since only a sweep renews it: whether sweeps still run, and whether
//! the documents are public now.

use futures_util::future::join_all;
use keywell_model::keys::discovery::{ACCEPT, discovery_url};
use keywell_model::stack::StageName;
use keywell_model::state::{ConditionType, Status};
use keywell_model::{Problem, Reason};
use keywell_shared::io::http::{Http, Method, Repeat};
use strum::VariantArray;

use super::stack::Stack;
use crate::base::Sweeps;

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

/// Why an issuer that was last seen to be served is not. No answer at all may be this machine's fault.
pub async fn unserved(http: &Http, status: &Status) -> Option<Problem> {
    status.conditions.iter().find(|it| it.kind == ConditionType::Published && it.status)?;
    let url = discovery_url(status.url.as_deref()?);
    let request = http.request(Method::GET, &url).header("accept", ACCEPT);
    let answer = http.send(request, Repeat::Unsafe).await.ok()?.status;
    matches!(answer.as_u16(), 401 | 403 | 404).then(|| {
        let hint = format!(
            "the next sweep mends this if it can; `keywell doctor {}` says more",
            status.name
        );
        Problem::new(
            Reason::NotServed,
            format!("an anonymous GET of {url} answers {answer} now"),
            hint,
        )
    })
}
