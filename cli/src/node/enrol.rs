//! A node's first state, from the cluster as it is found. Pure.

use keywell_model::{Period, Problem, Result};

use super::clock::Clock;
use super::keys::{KeyPair, Setup};
use super::observed::Observed;
use super::obstacles::check_retain;
use super::orders::refuse;
use super::settings::{DAY, HOUR, Settings};
use super::state::State;
use crate::base::ApiServer;

const SHORTEST_RESTART: Period = Period::from_secs(30);

/// What the node's disk holds.
pub(super) struct Found {
    pub state: Option<State>,
    /// In the file that keywell's flags name.
    pub signer: Option<KeyPair>,
    /// In the distribution's own files.
    pub original: Result<Setup>,
}

impl Settings {
    /// A cap that the cluster has is kept.
    pub(super) fn take_cap(&mut self, observed: &Observed) {
        let server = observed.own.iter().chain(observed.peers.values().flatten()).next();
        let cap = server.map(|it| it.token_life).filter(|&life| life < ApiServer::UNCAPPED);
        self.token_life = cap.unwrap_or(DAY);
        self.owns_cap = cap.is_none() || observed.roster.value.nodes.values().any(|it| it.owns_cap);
    }
}

pub(super) fn begin(
    settings: Settings,
    found: Found,
    observed: &Observed,
    clock: Clock,
    is_joining: bool,
) -> Result<State> {
    check(&settings, observed)?;
    let Found { state, signer, original } = found;
    let mut state = match state {
        Some(mut state) if state.fits(signer.as_ref(), observed) => {
            state.stay();
            state.due = state.due.min(state.clock.after(settings.rotate_every));
            if let Some(period) = settings.old_tokens_last {
                let end = state.clock.after(period.max(settings.token_life));
                state.tokens_end = state.tokens_end.min(end);
            }
            State { settings, ..state }
        }
        earlier => {
            let state = match &observed.own {
                Ok(_) if is_joining => {
                    refuse("this node's API server runs already", "leave --join out")
                }
                Ok(server) => take_over(settings, signer, original, server, observed, clock),
                Err(_) if is_joining => join(settings, original.ok(), observed, clock),
                Err(problem) => {
                    let hint =
                        "start it, or check --server; on a new node, pass --join before it starts";
                    Err(problem.clone().with_hint(hint))
                }
            }?;
            match earlier {
                Some(State { revoking, unrevoked, leaked, dropped, .. }) => {
                    State { revoking, unrevoked, leaked, dropped, ..state }
                }
                None => state,
            }
        }
    };
    // Later nodes do not, or enrolling one would cover up a stranger's key.
    if observed.roster.value.nodes.is_empty() {
        state.retiring.extend(observed.published().into_iter().flatten().cloned());
    }
    Ok(state)
}

fn check(settings: &Settings, observed: &Observed) -> Result<()> {
    let Settings { issuer, name, server: address, token_life, .. } = settings;
    let outside = observed.outside.as_ref().map_err(Problem::clone)?;
    let server = observed.own.iter().chain(observed.peers.values().flatten()).next();
    if let Some(server) = server.filter(|server| server.issuer != outside.url) {
        let hint = format!(
            "check the issuer's name, or first apply both phases of `keywell snippet {issuer}`"
        );
        return refuse(
            format!("the cluster signs as {}, and {issuer} is {}", server.issuer, outside.url),
            hint,
        );
    }
    if !settings.distribution.sets_flags() && server.is_some_and(|it| it.token_life > *token_life) {
        let hint = format!(
            "start it with --service-account-max-token-expiration={}s",
            token_life.as_secs()
        );
        return refuse(format!("the API server grants tokens for longer than {token_life}"), hint);
    }
    if *token_life < HOUR {
        return refuse("Kubernetes takes no cap on tokens under 1h", "raise --max-token-life");
    }
    check_retain(*token_life, outside.retain)?;
    if settings.restart_timeout < SHORTEST_RESTART {
        return refuse(
            format!("an API server may need {SHORTEST_RESTART} to restart"),
            "raise --restart-timeout",
        );
    }
    if settings.rotate_every < DAY.max(settings.publish_ahead) {
        return refuse(
            "a key has to sign for a day, and for --publish-ahead",
            "raise --rotate-every",
        );
    }
    if observed.own.is_ok() && !observed.hosts.contains(&observed.hostname) {
        let hint = "run this on a control plane node, with Kubernetes 1.27 or later";
        return refuse(
            format!("no API server has a lease for the host {}", observed.hostname),
            hint,
        );
    }
    for (other, member) in &observed.roster.value.nodes {
        if other == name && member.hostname != observed.hostname {
            let hint = format!(
                "pass another --name; if that host is gone, run `keywell node leave --node {name}` on a peer"
            );
            return refuse(format!("the host {} is enrolled as {name}", member.hostname), hint);
        }
        if other != name && (member.server == *address || member.hostname == observed.hostname) {
            let hint = format!(
                "--server has to be this node's own, not a load balancer; if this is that node, pass --name {other}, and if it is gone, run `keywell node leave --node {other}` on a peer"
            );
            return refuse(
                format!("{other} is enrolled as the host {} at {}", member.hostname, member.server),
                hint,
            );
        }
    }
    let is_foreign = |key| server.is_none_or(|server| !server.accepts(key));
    if outside.other_sources.get(name).is_some_and(|keys| keys.iter().any(is_foreign)) {
        let hint = format!("pass another --name, or run `keywell keys retire {issuer} {name}`");
        return refuse(format!("the source `{name}` holds keys that are not this cluster's"), hint);
    }
    Ok(())
}

impl State {
    /// Whether it is of this server: not after a restore, a change by hand, or `leave --node`.
    fn fits(&self, on_disk: Option<&KeyPair>, observed: &Observed) -> bool {
        let Some(installed) = &self.installed else { return true };
        match &observed.own {
            Err(_) => {
                self.wrote(on_disk) && observed.roster.value.nodes.contains_key(&self.settings.name)
            }
            Ok(_) if self.pending.is_some() => true,
            Ok(server) if installed.has_flags => {
                self.wrote(on_disk) || server.signer == *installed.signer.fingerprint()
            }
            Ok(server) => installed.difference(server).is_none(),
        }
    }

    /// Whether the signing key file may be overwritten without losing a key.
    pub(super) fn wrote(&self, on_disk: Option<&KeyPair>) -> bool {
        let both = on_disk.zip(self.signer());
        self.pending.is_some() || both.is_none_or(|(found, own)| found.public == own.public)
    }
}

fn join(
    settings: Settings,
    original: Option<Setup>,
    observed: &Observed,
    clock: Clock,
) -> Result<State> {
    if observed.running_peers().next().is_none() {
        return refuse(
            "no other node is enrolled",
            "run `keywell node init` on the running nodes first",
        );
    }
    let mut state = State::new(settings, clock, None);
    state.originals.extend(original.iter().flat_map(Setup::fingerprints).cloned());
    Ok(state)
}

/// Whatever the server signs with and accepts stays so.
fn take_over(
    settings: Settings,
    on_disk: Option<KeyPair>,
    original: Result<Setup>,
    server: &ApiServer,
    observed: &Observed,
    clock: Clock,
) -> Result<State> {
    let (original, roster) = (original?, &observed.roster.value);
    let candidates = [Some(&original.signer), on_disk.as_ref()];
    let Some(signer) =
        candidates.into_iter().flatten().find(|it| *it.fingerprint() == server.signer)
    else {
        let message =
            format!("the API server signs with {}, which is not in the usual file", server.signer);
        return refuse(message, "check --server; for other files, use the distribution `other`");
    };
    if roster.leaked.contains(&server.signer) || roster.dropped.contains(&server.signer) {
        let hint =
            "stop this API server, and enrol the node with --join and a short --publish-ahead";
        return refuse("this node signs with a key that the cluster has dropped", hint);
    }
    let has_flags = *signer != original.signer
        || roster.active_keys().any(|key| server.accepts(key) && !original.accepts(key));
    // Undoing the first restart, and the way back, start the server with the usual files.
    if let Some(how) = original.difference(server).filter(|_| !has_flags) {
        let hint = "have it run with those alone; for other files, use the distribution `other`";
        return refuse(format!("going by its usual key files, the API server {how}"), hint);
    }
    let installed = Setup { has_flags, ..Setup::new(signer, &server.accepted) };
    let mut state = State::new(settings, clock, Some(installed.clone()));
    state.originals.extend(original.fingerprints().cloned());
    for key in &installed.accepted {
        if !state.holds(key.fingerprint()) && !roster.lists(key.fingerprint()) {
            state.keep(key, state.clock.now);
        }
    }
    Ok(state)
}
