//! Tearing an issuer down.

use keywell_model::stack::layout::Input;
use keywell_model::state::{ConditionType, Lifecycle, Status};
use keywell_model::{Name, Period, Problem, Reason};

use super::stack::Issuer;
use super::upload::Upload;
use super::wait::{self, Verdict};
use crate::base::{Error, Result};

impl Issuer<'_> {
    /// The status to destroy by. A tombstone may be a restored one, so the functions look first.
    pub async fn status_to_destroy(&self, timeout: Period) -> Result<Status> {
        self.restore_status().await;
        match self.stack.status(self.name).await? {
            Some(status) if status.lifecycle != Lifecycle::Destroyed => return Ok(status),
            Some(_) => self.reconcile().await?,
            None => {}
        }
        if !self.has_manifest().await? {
            return Ok(self.status_or_tombstone().await?);
        }
        // A teardown deletes the manifest, so this one starts an issuer, perhaps in another run.
        let judge = |status: &Status| match status.lifecycle {
            Lifecycle::Destroyed => Verdict::waiting_for("the uploaded manifest to be taken"),
            _ => Verdict::Done,
        };
        wait::until(self, &[], timeout, judge).await
    }

    /// The other issuers that trade this one's tokens, and would those of the next of its name.
    pub async fn minting_issuers(&self, status: &Status) -> Vec<Name> {
        let (mut others, problems) = match self.stack.statuses().await {
            Ok(found) => found,
            Err(problem) => (Vec::new(), vec![problem]),
        };
        for problem in problems {
            self.progress.warn(&format!("cannot tell every issuer that mints from it: {problem}"));
        }
        let is_this = |from: &str| from == self.name.as_str() || Some(from) == status.last_url();
        others.retain(|other| {
            other.name != *self.name && other.mint.values().any(|it| is_this(&it.from))
        });
        others.into_iter().map(|other| other.name).collect()
    }

    /// Destroys the issuer that has this `uid`, and no later one of its name. Returns the tombstone.
    pub async fn destroy(&self, uid: &str, abandon: &[Name], timeout: Period) -> Result<Status> {
        let mut receipts = Vec::new();
        for connection in abandon {
            receipts.push(self.abandon(connection).await?);
        }
        receipts.push(Upload::new(Input::Destroy, uid).send(self).await?);

        let judge = |status: &Status| match status.lifecycle {
            Lifecycle::Destroyed => Verdict::Done,
            // The state may have been lost on the way, so this is no proof of a teardown.
            _ if status.uid != uid => Verdict::Stuck(Error::failed(
                Reason::Conflict,
                format!(
                    "{} is now another issuer than the one that was to be destroyed",
                    self.name
                ),
                "see what it has with `keywell status`",
            )),
            Lifecycle::Destroying if receipts.iter().all(|r| r.is_in(status)) => teardown(status),
            _ => match receipts.iter().find_map(|receipt| receipt.refusal(status)) {
                Some(refusal) => Verdict::Stuck(refusal.into()),
                None => Verdict::waiting_for("the teardown to start"),
            },
        };
        // A finished teardown has deleted its inputs, so the receipts may never show.
        wait::until(self, &[], timeout, judge).await
    }
}

fn teardown(status: &Status) -> Verdict {
    match status.teardown_obstacle() {
        None => Verdict::waiting_for("the trust, then the documents, then the keys to go"),
        Some((ConditionType::Registered, Problem { reason, message, hint })) => {
            let hint = format!("{hint}; if the party is gone for good, pass --abandon CONNECTION");
            Verdict::Stuck(Error::failed(reason, message, hint))
        }
        Some((_, problem)) => Verdict::Stuck(problem.into()),
    }
}
