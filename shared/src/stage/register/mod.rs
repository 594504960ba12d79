//! `register`: from a served issuer to trust at each party, parameters in SSM, and the status.

mod apply;
mod outputs;
mod preview;
mod progress;
mod status;
mod survey;
mod trust;

use std::rc::Rc;

use jiff::Timestamp;

use self::survey::Task;
use super::sweep::{self, Sweep};
use super::{Health, Stage, event, publish, rotate};
use crate::lambda::{self, Environment};
use crate::memo::Recency;
use crate::metrics::Metric;
use crate::party::{Sessions, aws_connection};
use crate::preview::{CheckReply, Preview, PreviewRequest};
use crate::state::{Keyring, Lifecycle, Published, Purpose, Record, Registered, Status, Versioned};
use crate::store::{Claims, Control, Secrets, Stored};
use crate::{Name, Result, layout};

pub async fn serve(env: Environment) -> Result<(), lambda::Error> {
    super::serve::<Register>(env).await
}

struct Register {
    env: Rc<Environment>,
    control: Control,
    secrets: Rc<Secrets>,
    sessions: Sessions,
}

struct Inputs {
    published: Stored<Published>,
    own: Own,
}

/// The two objects that this stage writes.
struct Own {
    record: Option<Stored<Registered>>,
    status: Option<Status>,
    /// Set for a damaged status too, which is simply written again.
    status_etag: Option<String>,
}

impl Stage for Register {
    const NAME: &'static str = "register";
    const FOLLOWS: &'static str = Published::PREFIX;
    type Inputs = Inputs;

    fn new(env: &Rc<Environment>) -> Self {
        let secrets = Rc::new(Secrets::new(env));
        Self {
            env: Rc::clone(env),
            control: Control::new(env),
            sessions: Sessions::new(env, &secrets),
            secrets,
        }
    }

    fn control(&self) -> &Control {
        &self.control
    }

    async fn read(&self, issuer: &Name) -> Result<Option<Inputs>> {
        let (published, own) =
            tokio::try_join!(self.control.read::<Published>(issuer), self.read_own(issuer))?;
        // A restored record is out of date, and could bring back trust that has been removed.
        let is_current = |published: &Stored<Published>| {
            own.status
                .as_ref()
                .is_none_or(|status| status.generation <= published.value.keyring.generation)
        };
        Ok(published.filter(is_current).map(|published| Inputs { published, own }))
    }

    fn revision(inputs: &Inputs) -> String {
        inputs.published.etag.clone()
    }

    /// Some parties have to be told, and the status is how the user learns that it is done.
    fn carries_revocation(Inputs { published, own }: &Inputs) -> bool {
        let told = own.status.as_ref().map_or(0, |status| status.revoked_keys().count());
        published.value.keyring.revoked.len() > told
    }

    async fn idle(&self, Inputs { published, own }: Inputs) -> Result<Option<Health>> {
        let published = &published.value;
        let stored = own.record.as_ref().map(|stored| &stored.value);
        let Some(stored) =
            stored.filter(|record| record.generation == published.keyring.generation)
        else {
            return Ok(None);
        };
        if has_duties(&published.keyring, stored) {
            let task = Task {
                keyring: &published.keyring,
                published: Some(published),
                record: stored,
                recency: Recency::ThisRun,
            };
            let survey = self.survey(&task).await;
            if survey.plans.values().flatten().any(|plan| plan.steps().next().is_some()) {
                return Ok(None);
            }
            let progress = self.apply_parties(&task, survey).await;
            if !progress.writes.is_empty() || self.finish(&task, progress).await != *stored {
                return Ok(None);
            }
        }
        let status = status::build(
            &self.env.stack,
            published,
            stored,
            own.status.as_ref(),
            Timestamp::now(),
        );
        Ok((own.status.as_ref() == Some(&status)).then(|| health(published, stored, &status)))
    }

    async fn converge(&self, Inputs { published, mut own }: Inputs) -> Result<Health> {
        let (published, keyring) = (&published.value, &published.value.keyring);
        let copy = self.control.recovery_copy(&keyring.name).await?;
        if copy.is_some_and(|copy| copy.generation > keyring.generation) {
            // The record may be a restored one. Either way, `publish` has a newer one to write.
            return Ok(Health::NotReady);
        }
        let mut known = own.known();
        known.repairs.retain(|_| known.uid == keyring.uid);
        let record = if has_duties(keyring, &known) {
            self.recall_outputs(&keyring.name, &mut known).await?;
            let task = Task {
                keyring,
                published: Some(published),
                record: &known,
                recency: Recency::Fresh,
            };
            let survey = self.survey(&task).await;
            let intent = self.intent(&task, &survey);
            self.save(&keyring.name, &intent, &mut own.record).await?;
            let mut record = self.finish(&task, self.apply_parties(&task, survey).await).await;
            self.release_claims(&keyring.name, &intent, &mut record).await;
            record
        } else {
            let cleared = keyring.lifecycle != Lifecycle::Active;
            Registered {
                uid: keyring.uid.clone(),
                generation: keyring.generation,
                cleared,
                ..known
            }
        };
        if let Some(problem) = &record.problem {
            tracing::warn!(reason = %problem.reason, %problem, "not everything is registered");
        }
        self.save(&keyring.name, &record, &mut own.record).await?;

        let status = status::build(
            &self.env.stack,
            published,
            &record,
            own.status.as_ref(),
            Timestamp::now(),
        );
        if own.status.as_ref() != Some(&status) {
            self.control.write(&keyring.name, &status, own.status_etag.as_deref()).await?;
        }
        Ok(health(published, &record, &status))
    }

    async fn preview(&self, request: PreviewRequest) -> Result<Preview> {
        let PreviewRequest::Keyring(keyring) = request else {
            return Err(event::misdirected("plan"));
        };
        let record = &mut self.read_own(&keyring.name).await?.known();
        if !has_duties(&keyring, record) {
            return Ok(Preview::default());
        }
        self.recall_outputs(&keyring.name, record).await?;
        Ok(self
            .describe(&Task {
                keyring: &keyring,
                published: None,
                record,
                recency: Recency::ThisRun,
            })
            .await)
    }

    async fn check(&self, connection: &Name) -> CheckReply {
        Ok(self.sessions.await_new(connection).await?.access())
    }

    async fn secrets_key(&self) -> Result<Rc<String>> {
        self.secrets.key().await
    }

    async fn after_sweep(&self, sweep: &mut Sweep) -> Result<()> {
        self.emit_metrics(sweep).await;
        self.secrets.seal(&layout::connections_path(&self.env.stack.name)).await
    }
}

impl Register {
    /// One metric watches all three schedules: if this sweep stops, the metric goes missing.
    async fn emit_metrics(&self, sweep: &Sweep) {
        let stack = &self.env.stack;
        let not_ready = sweep.summary.not_ready + sweep.summary.failed;
        // The alarm counts samples, and is to fire on the second sweep, not on the first one's retry.
        if not_ready > 0 && !sweep.is_retry {
            Metric::IssuersNotReady.emit(stack, not_ready as u64);
        }
        let last = |stage| sweep::last_finished(&self.control, stage);
        let (rotated, published) = tokio::join!(last(rotate::NAME), last(publish::NAME));
        if let Some(oldest) = rotated.min(published) {
            Metric::SweepLagSeconds.emit(
                stack,
                Timestamp::now().duration_since(oldest).as_secs().try_into().unwrap_or(0),
            );
        }
    }

    /// A record that knows of no parameter may stand for a lost one. Outputs in SSM then say at
    /// which connections the issuer has something, whether the manifest names those or not.
    async fn recall_outputs(&self, issuer: &Name, record: &mut Registered) -> Result<()> {
        if !record.parameters.is_empty() || record.cleared {
            return Ok(());
        }
        let path = layout::issuer_parameters(&self.env.stack.name, issuer);
        for name in self.secrets.parameters.values_under(&path).await?.into_keys() {
            if let Some((identity, connection)) = layout::owner_of_output(&path, &name) {
                record.connections.entry(connection.clone()).or_default();
                let purpose = Purpose { identity: Some(identity), connection: Some(connection) };
                record.parameters.insert(name, purpose);
            }
        }
        Ok(())
    }

    async fn read_own(&self, issuer: &Name) -> Result<Own> {
        let key = Status::key(issuer);
        let (record, status) =
            tokio::try_join!(self.control.read(issuer), self.control.salvage(&key))?;
        let (status, status_etag) = status.map(|stored| (stored.value, stored.etag)).unzip();
        Ok(Own { record, status: status.flatten(), status_etag })
    }

    async fn save(
        &self,
        issuer: &Name,
        record: &Registered,
        stored: &mut Option<Stored<Registered>>,
    ) -> Result<()> {
        if stored.as_ref().is_none_or(|stored| stored.value != *record) {
            let etag = self.control.write(issuer, record, Stored::expect(stored.as_ref())).await?;
            *stored = Some(Stored { value: record.clone(), etag });
        }
        Ok(())
    }

    fn claims(&self) -> Claims<'_> {
        Claims { control: &self.control, stage: Self::NAME }
    }
}

impl Own {
    /// The record. If it is lost or restored, the status says where else to look for markers.
    fn known(&self) -> Registered {
        let blank = || Registered { format: Registered::FORMAT, ..Registered::default() };
        let mut record = self.record.as_ref().map_or_else(blank, |stored| stored.value.clone());
        let Some(status) =
            self.status.as_ref().filter(|status| status.generation > record.generation)
        else {
            return record;
        };
        for (connection, holdings) in &mut record.connections {
            // What has been released since must not be taken for keywell's again.
            holdings.identities.retain(|name, _| {
                status.outputs.get(name).is_some_and(|outputs| outputs.contains_key(connection))
            });
        }
        let connections = status.outputs.values().flat_map(|outputs| outputs.keys().cloned());
        for connection in connections.chain(status.provider_arn.as_ref().map(|_| aws_connection()))
        {
            record.connections.entry(connection).or_default().settled = None;
        }
        for (identity, connections) in &status.parameters {
            for (connection, names) in connections {
                let purpose = Purpose {
                    identity: Some(identity.clone()),
                    connection: Some(connection.clone()),
                };
                record
                    .parameters
                    .extend(names.values().map(|name| (name.clone(), purpose.clone())));
            }
        }
        record
    }
}

/// With no manifest nothing changes: that is not the same as a manifest that wants nothing.
fn has_duties(keyring: &Keyring, record: &Registered) -> bool {
    match keyring.lifecycle {
        Lifecycle::Active => keyring.manifest.is_some(),
        Lifecycle::Destroying => true,
        Lifecycle::Destroyed => !record.connections.is_empty(),
    }
}

fn health(published: &Published, record: &Registered, status: &Status) -> Health {
    if status.ready
        || status.lifecycle == Lifecycle::Destroyed
        || status::awaits_first_signer(published, status)
    {
        return Health::Fine;
    }
    // `publish` has had its own second try at what it recorded.
    match Health::of(record.problem.as_ref().filter(|_| published.problem.is_none())) {
        Health::Fine => Health::NotReady,
        health => health,
    }
}
