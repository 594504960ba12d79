//! Secrets in SSM, under a key of the stack's own. SSM's default key opens to anyone who may read.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use aws_sdk_kms::types::KeySpec;
use backon::{ExponentialBuilder, Retryable};
use jiff::Timestamp;
use keywell_model::stack::{PARAMETER_CONTEXT, SECRETS_TAG, Stack};
use keywell_model::{Problem, Reason, Result};
use secrecy::{ExposeSecret, SecretString};
use serde_json::json;
use tokio::time::sleep;

use super::parameters::Revision;
use super::{
    KeyRequest, KeyStore, Kms, Labels, NAME_IS_FREE_AFTER, ParameterReader, ParameterStore,
    Parameters, Values,
};
use crate::io::Environment;
use crate::io::cache::{Cache, Freshness};
use crate::io::connection::holds_secret;

/// Ends the name of the copy that stands in while a parameter is made anew.
const MOVING: &str = ".moving";

pub(crate) struct Secrets {
    pub parameters: Rc<Parameters>,
    env: Rc<Environment>,
    kms: Kms,
    key: Cache<String>,
}

impl Secrets {
    pub(crate) fn new(env: &Rc<Environment>) -> Self {
        let parameters = Rc::new(Parameters::new(env));
        Self { parameters, env: Rc::clone(env), kms: Kms::new(env), key: Cache::default() }
    }

    /// A connection's JSON.
    pub(crate) async fn read(&self, name: &str) -> Result<Option<SecretString>> {
        match self.parameters.secret(name).await? {
            None => self.parameters.secret(&format!("{name}{MOVING}")).await,
            found => Ok(found),
        }
    }

    /// The key's ARN. A key costs a dollar a month, so it is made when the first secret needs it.
    pub(crate) async fn key(&self) -> Result<Rc<String>> {
        self.key.get(Freshness::Cached, Box::pin(self.find_or_create_key())).await
    }

    /// Moves the connections under `path` to the key, if their secrets are exposed.
    pub(crate) async fn seal(&self, path: &str) -> Result<()> {
        let names = self.parameters.values_under(path).await?;
        let (mut moving, mut problems) = (BTreeSet::new(), Vec::new());
        for name in names.keys() {
            if let Some(original) = name.strip_suffix(MOVING) {
                moving.insert(original);
                continue;
            }
            match self.start_move(name).await {
                Ok(true) => drop(moving.insert(name)),
                Ok(false) => {}
                Err(problem) => problems.push(problem),
            }
        }
        for name in moving {
            if let Err(problem) = self.finish_move(name).await {
                problems.push(problem);
            }
        }
        Problem::fail_on_any(problems)
            .map_err(|all| all.about("a secret is not under the stack's key"))
    }

    /// Puts a copy in the place of an exposed parameter, and returns whether it was one.
    /// Overwriting would not do: old versions stay readable for as long as the parameter exists.
    async fn start_move(&self, name: &str) -> Result<bool> {
        let history = self.parameters.history(name, Values::Decrypted).await?;
        let leaks = |old: &Revision| old.is_exposed && holds_secret(old.value.expose_secret());
        let latest = match history.last() {
            Some(latest) if history.iter().any(leaks) => latest,
            _ => return Ok(false),
        };
        let copy = format!("{name}{MOVING}");
        match self.write(&copy, latest, self.labels(name, latest).await?).await {
            Err(problem) if problem.reason == Reason::Conflict => {
                self.write(&copy, latest, Labels::default()).await
            }
            outcome => outcome,
        }?;
        // SSM has no conditional delete. This leaves another writer the least time to be undone.
        let current = self.parameters.history(name, Values::Encrypted).await?.pop();
        if current.is_some_and(|current| current.written_at == latest.written_at) {
            self.parameters.delete(name).await?;
        }
        Ok(true)
    }

    /// The copy goes only once the parameter is there again, be it from someone else.
    async fn finish_move(&self, name: &str) -> Result<()> {
        let copy = format!("{name}{MOVING}");
        let kept = loop {
            let Some(kept) = self.parameters.history(&copy, Values::Decrypted).await?.pop() else {
                return Ok(());
            };
            let free_at = kept.written_at.checked_add(NAME_IS_FREE_AFTER).unwrap_or(Timestamp::MAX);
            match Duration::try_from(free_at.duration_since(Timestamp::now())) {
                Ok(rest) => sleep(rest).await,
                Err(_) => break kept,
            }
        };
        if self.parameters.history(name, Values::Encrypted).await?.is_empty() {
            self.write(name, &kept, self.labels(&copy, &kept).await?).await?;
            tracing::info!(name, "moved under the stack's key");
        }
        self.parameters.delete(&copy).await
    }

    async fn labels(&self, name: &str, revision: &Revision) -> Result<Labels> {
        let mut tags = self.parameters.tags(name).await?;
        tags.retain(|tag, _| !tag.starts_with("aws:"));
        Ok(Labels { tags: Some(tags), description: revision.description.clone() })
    }

    async fn write(&self, name: &str, revision: &Revision, labels: Labels) -> Result<()> {
        let value = &revision.value;
        let key = if holds_secret(value.expose_secret()) { Some(self.key().await?) } else { None };
        self.parameters.put_secret(name, value, key.as_deref().map(String::as_str), labels).await
    }

    /// Of two runs that each make a key, the alias says whose counts.
    async fn find_or_create_key(&self) -> Result<String> {
        let (stack, kms) = (&self.env.stack, &self.kms);
        let alias = format!("alias/{}/secrets", stack.name);
        let aliased =
            async || Ok::<_, Problem>(kms.describe(&alias).await?.and_then(|key| key.arn));
        if let Some(arn) = aliased().await? {
            return Ok(arn);
        }
        let candidate = match unaliased_key(kms, stack).await? {
            Some(arn) => arn,
            None => kms.create(key_request(stack)).await?,
        };
        let settle = || async {
            if kms.create_alias(&alias, &candidate).await.map_err(Kms::too_new)? {
                return Ok(candidate.clone());
            }
            let message = format!("KMS does not show {alias} yet");
            aliased().await?.ok_or_else(|| Problem::new(Reason::Pending, message, "try again"))
        };
        let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(250));
        let is_pending = |problem: &Problem| problem.reason == Reason::Pending;
        let arn = settle.retry(backoff.with_max_times(5)).when(is_pending).await?;
        if arn != candidate {
            kms.schedule_deletion(&candidate).await?;
        }
        Ok(arn)
    }
}

/// A key that a crash left without its alias, or whose alias someone deleted.
async fn unaliased_key(kms: &Kms, stack: &Stack) -> Result<Option<String>> {
    for arn in kms.search(&stack.marker(), Freshness::Fresh).await? {
        if kms.describe(&arn).await?.is_some_and(|key| key.enabled) {
            return Ok(Some(arn));
        }
    }
    Ok(None)
}

/// A connection opens to its one function. For a token, IAM decides.
fn key_request(stack: &Stack) -> KeyRequest {
    let (register, rotate) = (&*stack.register_role_arn, &*stack.rotate_role_arn);
    let [connections, key_sources] = stack.connection_arns();
    let reader = |sid, role, parameters: &String| {
        let mut statement = KeyRequest::allow(sid, &[role], &["kms:Decrypt"]);
        statement["Condition"]["StringLike"] = json!({PARAMETER_CONTEXT: parameters});
        statement
    };
    let upkeep =
        ["kms:CreateAlias", "kms:DescribeKey", "kms:ListResourceTags", "kms:ScheduleKeyDeletion"];
    let statements = vec![
        KeyRequest::allow("Upkeep", &[register, rotate], &upkeep),
        reader("Connections", register, &connections),
        reader("KeySources", rotate, &key_sources),
        json!({
            "Sid": "Tokens", "Effect": "Allow", "Principal": {"AWS": stack.iam_arn("root")},
            "Action": "kms:Decrypt", "Resource": "*",
            "Condition": {"StringNotLike": {PARAMETER_CONTEXT: [connections, key_sources]}},
        }),
        json!({
            "Sid": "WhoeverMayWriteTheParameter", "Effect": "Allow", "Principal": {"AWS": "*"},
            "Action": ["kms:Encrypt", "kms:GenerateDataKey"], "Resource": "*",
            "Condition": {
                "StringEquals": {"kms:CallerAccount": stack.account},
                "StringLike": {"kms:ViaService": format!("ssm.{}.*", stack.region)},
            },
        }),
    ];
    KeyRequest {
        purpose: "encrypts connections and tokens in SSM".to_owned(),
        spec: KeySpec::SymmetricDefault,
        stack_tag: SECRETS_TAG,
        marker: stack.marker(),
        statements,
    }
}
