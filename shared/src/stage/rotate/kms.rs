//! An issuer's signing keys, as KMS has them.

use std::collections::BTreeSet;
use std::time::Duration;

use aws_sdk_kms::types::{KeyMetadata, KeySpec, KeyState};
use backon::{ExponentialBuilder, Retryable};
use keywell_model::keys::Algorithm;
use keywell_model::stack::STACK_TAG;
use keywell_model::state::{Keyring, Phase};
use keywell_model::{Name, Reason, Result};

use super::Rotate;
use super::schedule::{Fitness, KmsFacts, KmsKey};
use crate::io::cache::Freshness;
use crate::io::store::{KeyRequest, Kms};

impl Rotate {
    /// Checks the keyring's keys and, if one may be unrecorded, looks for others with its marker.
    pub(super) async fn observe_kms(&self, keyring: &Keyring, freshness: Freshness) -> KmsFacts {
        let mut facts =
            KmsFacts { searched: keyring.kms.search_until.is_some(), ..KmsFacts::default() };
        for (key, arn) in keyring.keys.iter().filter_map(|key| Some((key, key.kms_arn.as_ref()?))) {
            let fitness = self.kms.describe(arn).await.map(|found| fitness(found.as_ref()));
            // The keyring may be a restored one, which does not know that key's successors.
            facts.searched |= key.phase != Phase::Retiring && fitness == Ok(Fitness::Doomed);
            facts.listed.insert(arn.clone(), fitness);
        }
        facts.problem = self.find_unlisted(keyring, freshness, &mut facts).await.err();
        facts
    }

    /// Whether KMS has a key with the issuer's marker that is not on its way out.
    pub(super) async fn has_marked_keys(
        &self,
        issuer: &Name,
        freshness: Freshness,
    ) -> Result<bool> {
        for arn in self.kms.search(&self.env.stack.issuer_marker(issuer), freshness).await? {
            if fitness(self.kms.describe(&arn).await?.as_ref()) != Fitness::Doomed {
                return Ok(true);
            }
        }
        Ok(false)
    }

    async fn find_unlisted(
        &self,
        keyring: &Keyring,

        freshness: Freshness,
        facts: &mut KmsFacts,
    ) -> Result<()> {
        let mut arns = BTreeSet::from_iter(keyring.kms.unread.clone());
        if facts.searched {
            let marker = self.env.stack.issuer_marker(&keyring.name);
            arns.extend(self.kms.search(&marker, freshness).await?);
        }
        arns.retain(|arn| {
            !keyring.kms.spent.contains(arn)
                && keyring.keys.iter().all(|key| key.kms_arn.as_ref() != Some(arn))
        });
        let mut found = Vec::new();

        for arn in arns {
            let key = self.kms.describe(&arn).await.map_err(Kms::too_new)?;
            match fitness(key.as_ref()) {
                Fitness::Doomed => {}
                // KMS does not say which key it is until it is enabled, so the search goes on.
                Fitness::Disabled => facts.searched = false,
                // One that KMS does not show yet fails here, as too new.
                Fitness::Usable | Fitness::Missing => {
                    let created = key.and_then(|key| key.creation_date).map(|at| at.as_nanos());
                    found.push((created, self.read_key(&arn).await?));
                }
            }
        }
        found.sort_by_key(|(created, _)| *created);
        facts.unlisted = found.into_iter().map(|(_, key)| key).collect();
        Ok(())
    }

    /// Returns the ARN. `rotate` manages the key, and `mint` alone signs with it.
    pub(super) async fn create_key(&self, issuer: &Name, algorithm: Algorithm) -> Result<String> {
        let stack = &self.env.stack;
        let upkeep = [
            "kms:DescribeKey",
            "kms:GetPublicKey",
            "kms:ListResourceTags",
            "kms:ScheduleKeyDeletion",
        ];
        let spec =
            if algorithm == Algorithm::Es256 { KeySpec::EccNistP256 } else { KeySpec::Rsa2048 };
        let request = KeyRequest {
            purpose: format!("signs tokens of the issuer {issuer}"),
            spec,
            stack_tag: STACK_TAG,
            marker: stack.issuer_marker(issuer),
            statements: vec![
                KeyRequest::allow("Rotate", &[&stack.rotate_role_arn], &upkeep),
                KeyRequest::allow("Mint", &[&stack.mint_role_arn], &["kms:Sign"]),
            ],
        };
        self.kms.create(request).await
    }

    /// Waits a moment for a key that was just created.
    pub(super) async fn read_new_key(&self, arn: &str) -> Result<KmsKey> {
        let backoff =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_max_times(3);
        (|| self.read_key(arn))
            .retry(backoff)
            .when(|problem| problem.reason == Reason::Pending)
            .await
    }

    async fn read_key(&self, arn: &str) -> Result<KmsKey> {
        let public = self.kms.public_key(arn).await.map_err(Kms::too_new)?;
        Ok(KmsKey { public, arn: arn.to_owned() })
    }
}

fn fitness(key: Option<&KeyMetadata>) -> Fitness {
    match key.and_then(KeyMetadata::key_state) {
        Some(KeyState::Enabled) => Fitness::Usable,
        Some(KeyState::PendingDeletion) => Fitness::Doomed,
        Some(_) => Fitness::Disabled,
        None => Fitness::Missing,
    }
}
