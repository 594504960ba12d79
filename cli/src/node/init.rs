//! Enrolling this node, or changing its settings.

use std::net::UdpSocket;
use std::path::{Path, PathBuf};

use keywell_model::text::join;
use keywell_model::{Name, Period, Result};
use keywell_shared::io::http::Http;
use url::Url;

use super::clock::Clock;
use super::distribution::{Distribution, FlagsFile, KeyFiles};
use super::enrol::{self, Found};
use super::flags::advertised_server;
use super::host::Host;
use super::orders::refuse;
use super::run::Machine;
use super::settings::{DAY, Settings, Window};
use super::state::State;
use super::{Node, STATE_FILE, STATE_FOLDER, disk, load, systemd};
use crate::base::{Progress, Roster};
use crate::client::SignIn;

const ROTATE_EVERY: Period = Period::from_secs(90 * DAY.as_secs());
/// An API server with open watches takes a minute to stop.
const RESTART_TIMEOUT: Period = Period::from_secs(300);

/// What is left out stays as it was, or takes its default.
pub struct Request {
    pub issuer: Name,
    pub distribution: Distribution,
    pub is_joining: bool,
    pub has_timer: bool,
    pub name: Option<String>,
    pub server: Option<String>,
    pub kubeconfig: Option<PathBuf>,
    pub rotate_every: Option<Period>,
    pub publish_ahead: Option<Period>,
    pub token_life: Option<Period>,
    pub old_tokens_last: Option<Period>,
    pub window: Option<Window>,
    pub restart_timeout: Option<Period>,
    pub stack: Option<String>,
    /// The stack where none is named or known.
    pub usual_stack: String,
    pub region: Option<String>,
    pub profile: Option<String>,
    pub sign_in: Option<SignIn>,
}

/// A node that has passed every check, and of which nothing is written yet.
pub struct Enrolment<'a> {
    pub node: Node<'a>,
    /// What the user agrees to.
    pub changes: Vec<String>,
    /// What the timer runs, if there is to be one.
    program: Option<PathBuf>,
    is_joining: bool,
}

impl<'a> Enrolment<'a> {
    pub async fn prepare(
        request: Request,
        http: &'a Http,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let lock = disk::lock(Path::new(STATE_FOLDER), progress)?;
        let (mut earlier, mut clock) = (load()?, Clock::default());
        clock.advance(disk::uptime()?);
        let settings = request.settings(earlier.as_ref().map(|state| &state.settings))?;
        check_is_local(&settings.server)?;
        let mut host = Host { settings, http, progress };
        let observed =
            host.observe(&State::new(host.settings.clone(), clock.clone(), None)).await?;
        match &mut earlier {
            Some(state) => state.clock.advance(disk::uptime()?),
            None => host.settings.take_cap(&observed),
        }
        host.settings.token_life = request.token_life.unwrap_or(host.settings.token_life);
        let found =
            Found { state: earlier, signer: host.signer_on_disk()?, original: host.original() };
        let state =
            enrol::begin(host.settings.clone(), found, &observed, clock, request.is_joining)?;
        if let Some(file) =
            host.settings.distribution.flags_file().filter(|_| state.installed.is_some())
        {
            host.with_flags(&file, true)?;
        }
        let program = request.has_timer.then(disk::own_program).transpose()?;
        let changes = changes(&state, program.as_deref(), observed.hosts.len());
        let is_joining = request.is_joining && observed.own.is_err();
        let node = Node { host, state, first: Vec::new(), _lock: lock };
        Ok(Self { node, changes, program, is_joining })
    }

    pub async fn commit(self) -> Result<Node<'a>> {
        let Self { mut node, program, is_joining, .. } = self;
        let Node { host, state, _lock: lock, .. } = &mut node;
        host.back_up()?;
        if state.pending.is_none() {
            state.installed.iter().try_for_each(|setup| host.write_key_files(setup))?;
        }
        host.save(state)?;
        if lock.is_none() {
            *lock = disk::lock(Path::new(STATE_FOLDER), host.progress)?;
        }
        // A server that is started too early then exits, and does not sign with the original key.
        // kubeadm's `join` writes a new manifest from the cluster's flags.
        let lacks_manifest = matches!(host.settings.distribution.flags_file(), Some(FlagsFile::StaticPod(path)) if !path.exists());
        if is_joining && !lacks_manifest {
            host.write_flags(true)?;
        }
        if let Some(program) = program {
            systemd::start_timer(&program).await?;
        }
        Ok(node)
    }
}

impl Request {
    fn settings(&self, earlier: Option<&Settings>) -> Result<Settings> {
        let old = earlier.cloned().map_or_else(|| self.defaults(), Ok)?;
        let name = self.name.as_ref().unwrap_or(&old.name);
        let files = |distribution: &Distribution| distribution.key_files();
        if (&self.issuer, name, files(&self.distribution))
            != (&old.issuer, &old.name, files(&old.distribution))
        {
            let message = format!(
                "this node is enrolled as {} of {}, for {}",
                old.name, old.issuer, old.distribution
            );
            return refuse(
                message,
                "to change that or its key files, first run `keywell node leave` on every node",
            );
        }
        Ok(Settings {
            distribution: self.distribution.clone(),
            server: self.server.clone().unwrap_or(old.server),
            kubeconfig: self.kubeconfig.clone().unwrap_or(old.kubeconfig),
            rotate_every: self.rotate_every.unwrap_or(old.rotate_every),
            publish_ahead: self.publish_ahead.unwrap_or(old.publish_ahead),
            old_tokens_last: self.old_tokens_last.or(old.old_tokens_last),
            window: self.window.unwrap_or(old.window),
            restart_timeout: self.restart_timeout.unwrap_or(old.restart_timeout),
            stack: self.stack.clone().unwrap_or(old.stack),
            region: self.region.clone().or(old.region),
            profile: self.profile.clone().or(old.profile),
            sign_in: self.sign_in.clone().or(old.sign_in),
            ..old
        })
    }

    fn defaults(&self) -> Result<Settings> {
        let (distribution, hostname) = (self.distribution.clone(), disk::hostname()?);
        let advertised = match distribution.flags_file() {
            Some(FlagsFile::StaticPod(path)) => {
                disk::read(&path)?.as_deref().and_then(advertised_server)
            }
            _ => None,
        };
        let kubeconfig = self.kubeconfig.clone().or(distribution.kubeconfig());
        Ok(Settings {
            issuer: self.issuer.clone(),
            server: advertised.unwrap_or(format!("https://{hostname}:6443")),
            name: self.name.clone().unwrap_or(hostname),
            kubeconfig: kubeconfig
                .map_or_else(|| refuse("no kubeconfig is named", "pass --kubeconfig"), Ok)?,
            distribution,
            rotate_every: ROTATE_EVERY,
            publish_ahead: DAY,
            token_life: DAY,
            owns_cap: false,
            old_tokens_last: None,
            window: Window::Any,
            restart_timeout: RESTART_TIMEOUT,
            stack: self.usual_stack.clone(),
            region: None,
            profile: None,
            sign_in: None,
        })
    }
}

/// Behind a load balancer, a peer would be asked in this node's place.
fn check_is_local(server: &str) -> Result<()> {
    let addresses = Url::parse(server).ok().and_then(|url| url.socket_addrs(|| None).ok());
    if addresses.iter().flatten().any(|address| UdpSocket::bind((address.ip(), 0)).is_ok()) {
        return Ok(());
    }
    let hint = "pass --server with the address under which the other nodes reach this one";
    refuse(format!("{server} is not an address of this machine"), hint)
}

fn changes(state: &State, program: Option<&Path>, hosts: usize) -> Vec<String> {
    let Settings {
        issuer,
        name,
        server,
        distribution,
        rotate_every,
        publish_ahead,
        token_life,
        ..
    } = &state.settings;
    let KeyFiles { signing, accepted } = distribution.key_files();
    let mut changes = vec![
        format!("{name}, at {server}, signs with a new key of its own every {rotate_every}."),
        format!(
            "Each is published as the source `{name}` of {issuer} for {publish_ahead} first, and goes to the peers in the Secret kube-system/{}.",
            Roster::SECRET
        ),
        format!("keywell writes {STATE_FILE}, {} and {}.", signing.display(), accepted.display()),
    ];
    if let Some(file) = distribution.flags_file() {
        let shared = if matches!(file, FlagsFile::StaticPod(_)) {
            " and the ConfigMap kubeadm-config"
        } else {
            ""
        };
        changes.push(format!(
            "It names the two in the API server's flags, in {}{shared}, and caps requested tokens at {token_life}.",
            file.path().display()
        ));
    }
    let when = match state.settings.window {
        Window::Any => "at any time of day (see --window)".to_owned(),
        window => format!("within {window} UTC"),
    };
    let effect = if hosts > 1 {
        "Nodes take turns."
    } else {
        "On a single node, each restart is a short outage of the API."
    };
    let is_new = state.installed.as_ref().is_some_and(|setup| !setup.has_flags);
    let first = if is_new { "twice to move in, and then " } else { "" };
    changes
        .push(format!("It restarts the API server {first}about once a period, {when}. {effect}"));
    changes.push(match state.settings.old_tokens_last {
        Some(period) => format!(
            "The original key stays accepted for {period} more, and while a Secret holds a token."
        ),
        None => {
            "The original key stays accepted until you drop it (see --old-tokens-last).".to_owned()
        }
    });
    let strange =
        state.retiring.iter().filter(|key| !state.holds(key) && !state.originals.contains(key));
    let strange = join(strange);
    if !strange.is_empty() {
        changes.push(format!("These keys are published, and taken to be known, although no node uses them: {strange}."));
    }
    changes.push(match program {
        Some(program) => {
            format!("{} runs {} every five minutes.", systemd::TIMER, program.display())
        }
        None => "You run `keywell node rotate` every five minutes.".to_owned(),
    });
    changes
}
