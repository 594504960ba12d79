//! Reading the parties, the public URL and SSM for one issuer.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use keywell_model::keys::{Algorithm, KeySet, PublicKey};
use keywell_model::stack::layout;
use keywell_model::state::{Claim, Purpose, Resources};
use keywell_model::text::join;
use keywell_model::{Name, Problem, Reason, Result};

use super::Register;
use super::issuer::Issuer;
use super::outcome::Outcome;
use super::outputs::{self, Output, Parameters};
use crate::io::cache::{Cache, Freshness};
use crate::io::store::ParameterReader;
use crate::party::contract::{OVERLAP, Step};
use crate::party::{Client, Observation};
use crate::stage::Stage;

pub(crate) struct Observed {
    pub(super) issuer: Issuer,
    /// Whether `publish` has a newer record to write, as it has if this one is a restored one.
    pub(super) is_outdated: bool,
    /// By connection.
    pub(super) parties: BTreeMap<Name, Result<ObservedParty>>,
    pub(super) parameters: Result<Parameters>,
}

/// What is there at one connection, and what would stand in the way of changing it.
pub(super) struct ObservedParty {
    pub observation: Box<dyn Observation>,
    /// Why no trust may be widened. Looked into only if a step would.
    pub barrier: Option<Problem>,
    /// The claims that steps need, and other issuers have.
    pub owners: BTreeMap<Claim, Name>,
    /// What would be recorded if every step ran.
    prospect: Resources,
}

impl Register {
    pub(super) async fn look(&self, mut issuer: Issuer, freshness: Freshness) -> Result<Observed> {
        let is_leased = freshness == Freshness::Fresh && !issuer.is_preview();
        let mut is_outdated = false;
        if is_leased && let Some(copy) = self.env.control.recovery_copy(issuer.name()).await? {
            is_outdated = copy.generation > issuer.keyring().generation;
        }
        if is_outdated || !issuer.has_duties() {
            let (parties, parameters) = (BTreeMap::new(), Ok(Parameters::default()));
            return Ok(Observed { issuer, is_outdated, parties, parameters });
        }
        self.recall_outputs(&mut issuer).await?;

        let served = &Cache::default();
        let parties = issuer.connections().into_iter().map(async |connection| {
            let party = self.observe_party(&issuer, &connection, served, freshness).await;
            (connection, party)
        });
        let (parties, values) = tokio::join!(join_all(parties), self.parameter_values(&issuer));
        let parties = BTreeMap::from_iter(parties);
        let parameters = async {
            let mut parameters = Parameters::new(values?);
            let seen =
                parties.iter().filter_map(|(name, party)| Some((name, party.as_ref().ok()?)));
            let prospects = seen.map(|(name, party)| (name.clone(), party.prospect.clone()));
            for resources in [&issuer.record.connections, &prospects.collect()] {
                let desired = issuer.outputs(&self.env.stack, resources);
                self.trace_parameters(issuer.name(), &desired, &mut parameters).await?;
            }
            Ok(parameters)
        };
        let parameters = parameters.await;
        Ok(Observed { issuer, is_outdated, parties, parameters })
    }

    /// Finds out whose those parameters are that `desired` would change or drop.
    pub(super) async fn trace_parameters(
        &self,
        issuer: &Name,
        desired: &BTreeMap<String, Output>,
        parameters: &mut Parameters,
    ) -> Result<()> {
        let marker = Some(self.env.stack.issuer_marker(issuer));
        let trace = async |name: String| {
            let mut maker = outputs::Maker::Unknown;
            if self.secrets.parameters.marker(&name).await? == marker {
                maker = outputs::Maker::ThisIssuer;
            } else if desired.contains_key(&name)
                && let Some(owner) = self.claims().rival(&outputs::claim(&name), issuer).await?
            {
                maker = outputs::Maker::OtherIssuer(owner);
            }
            Ok::<_, Problem>((name, maker))
        };
        let makers = stream::iter(parameters.untraced(desired)).map(trace).buffered(OVERLAP);
        parameters.makers.extend(makers.try_collect::<Vec<_>>().await?);
        Ok(())
    }

    async fn observe_party(
        &self,
        issuer: &Issuer,
        connection: &Name,
        served: &Cache<KeySet>,
        freshness: Freshness,
    ) -> Result<ObservedParty> {
        let scope = issuer.scope(&self.env.stack, connection, Timestamp::now());
        let client = self.clients.get(connection).await?;
        let observation = client.clone().observe(&scope, freshness).await?;
        // What the party would do says which further reads are worth their cost.
        let mut plan = observation.plan(&scope);
        let mut barrier = None;
        if plan.steps().any(Step::widens) {
            barrier = self.check_served(issuer, &*client, served).await.err();
        }
        plan.admit(barrier.as_ref());
        let mut owners = BTreeMap::new();
        // Under the lease, taking a claim shows the same.
        if freshness == Freshness::Cached || issuer.is_preview() {
            let busy = plan.identities.values().filter(|object| !object.steps.is_empty());
            let claims = busy.flat_map(|object| object.claims.clone());
            owners = self.claims().rivals(claims, issuer.name()).await?;
        }
        let prospect = Outcome::expected(&plan, scope.recorded).resources;
        Ok(ObservedParty { observation, barrier, owners, prospect })
    }

    /// Trust is widened only in an issuer that this function has itself just fetched.
    async fn check_served(
        &self,
        issuer: &Issuer,
        client: &dyn Client,
        served: &Cache<KeySet>,
    ) -> Result<()> {
        let waiting = |problem: Problem| problem.about("waiting for the issuer to be served");
        if let Some(problem) = &issuer.published.problem {
            return Err(waiting(problem.clone()));
        }
        let algorithms: BTreeSet<Algorithm> = if issuer.is_preview() {
            issuer.keyring().public_keys().map(PublicKey::algorithm).collect()
        } else {
            let fetch = crate::io::issuer::verify(&self.env.http, issuer.keyring());
            let served = served.get(Freshness::Cached, fetch).await.map_err(waiting)?;
            served.keys.iter().map(PublicKey::algorithm).collect()
        };
        if algorithms.is_empty() || algorithms.iter().any(|&algorithm| client.accepts(algorithm)) {
            return Ok(());
        }
        Err(Problem::new(
            Reason::UnsupportedAlgorithm,
            format!("the issuer signs with {}, which this party does not accept", join(algorithms)),
            "give the issuer an RSA key, or correct the connection's `algorithms`",
        ))
    }

    /// A record that knows of no parameter may stand for a lost one. Outputs in SSM then say at
    /// which connections the issuer has something, whether the manifest names those or not.
    async fn recall_outputs(&self, issuer: &mut Issuer) -> Result<()> {
        let path = layout::issuer_parameters(&self.env.stack.name, issuer.name());
        let record = &mut issuer.record;
        if !record.parameters.is_empty() || record.cleared {
            return Ok(());
        }
        for name in self.secrets.parameters.values_under(&path).await?.into_keys() {
            if let Some((identity, connection)) = layout::owner_of_output(&path, &name) {
                record.connections.entry(connection.clone()).or_default();
                record.parameters.insert(name, Purpose::of(&identity, &connection));
            }
        }
        Ok(())
    }

    async fn parameter_values(&self, issuer: &Issuer) -> Result<BTreeMap<String, String>> {
        let stack = &self.env.stack;
        let path = layout::issuer_parameters(&stack.name, issuer.name());
        let mut elsewhere: BTreeSet<_> = issuer.record.parameters.keys().cloned().collect();
        elsewhere.extend(issuer.outputs(stack, &BTreeMap::new()).into_keys());
        // Names under an earlier ExtraParameterPrefix are out of reach, and so are forgotten.
        let elsewhere =
            Vec::from_iter(elsewhere.into_iter().filter(|name| stack.allows_parameter(name)));
        let (mut values, others) = tokio::try_join!(
            self.secrets.parameters.values_under(&path),
            self.secrets.parameters.values(&elsewhere)
        )?;
        values.extend(others);
        Ok(values)
    }
}
