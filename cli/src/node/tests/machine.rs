//! One node's view of the [`World`], and the commands that a timer or a user runs there.

use std::cell::{Cell, RefCell, RefMut};
use std::time::Duration;

use futures_util::FutureExt;
use jiff::Timestamp;
use keywell_model::{Period, Problem, Reason, Result};

use super::world::{Breakage, CACHE_FOR, CAP, Disk, RETAIN, Server, World, new_key, settings};
use crate::base::{ApiServer, Process};
use crate::cluster::Read;
use crate::node::clock::{Clock, Uptime};
use crate::node::enrol::{self, Found};
use crate::node::keys::{KeyPair, Setup};
use crate::node::observed::{Observed, Outside, Served};
use crate::node::plan::{Step, USUAL_SOURCE};
use crate::node::run::{Machine, run};
use crate::node::state::State;
use crate::node::{Pace, Report};

const URL: &str = "https://id.example/home";

pub(super) struct Cluster(RefCell<World>);

impl Cluster {
    pub(super) fn new(world: World) -> Self {
        Self(RefCell::new(world))
    }

    pub(super) fn world(&self) -> RefMut<'_, World> {
        self.0.borrow_mut()
    }

    pub(super) fn names(&self) -> Vec<String> {
        self.world().hosts.keys().cloned().collect()
    }

    pub(super) fn init(&self, name: &str) -> Result<()> {
        let (node, mut clock) = (self.node(name, None), Clock::default());
        clock.advance(node.uptime()?);
        let disk = self.world().host(name).disk.clone();
        let original = Ok(self.world().original.clone());
        let found = Found { state: disk.state, signer: disk.signing, original };
        let observed = node.look();
        let state = enrol::begin(settings(name), found, &observed, clock, observed.own.is_err())?;
        self.world().host(name).has_timer = true;
        state.installed.iter().try_for_each(|setup| node.write_key_files(setup))?;
        node.save(&state)?;
        self.rotate(name).map(drop)
    }

    /// Changes the node's state as one of the user's orders does, and runs.
    pub(super) fn order(
        &self,
        name: &str,
        order: impl FnOnce(&mut State, &Observed) -> Result<Vec<Step>>,
    ) -> Result<Report> {
        let node = self.node(name, None);
        let mut state = self.world().host(name).disk.state.clone().unwrap();
        state.clock.advance(node.uptime()?);
        let steps = order(&mut state, &node.look())?;
        node.save(&state)?;
        steps.iter().try_for_each(|step| node.apply(step).now_or_never().unwrap())?;
        self.run(name, None, Pace::AnyTime)
    }

    pub(super) fn rotate(&self, name: &str) -> Result<Report> {
        self.rotate_until(name, None)
    }

    /// The run is killed in place of its write of that number.
    pub(super) fn rotate_until(&self, name: &str, writes: Option<usize>) -> Result<Report> {
        self.run(name, writes, Pace::Routine)
    }

    fn run(&self, name: &str, writes: Option<usize>, pace: Pace) -> Result<Report> {
        let mut state = self.world().host(name).disk.state.clone().unwrap();
        self.world().host(name).is_running_keywell = true;
        let report = run(&self.node(name, writes), &mut state, pace).now_or_never().unwrap();
        self.world().host(name).is_running_keywell = false;
        report
    }

    /// Every timer that works fires once, in any order.
    pub(super) fn tick(&self) {
        let mut names = self.names();
        self.world().random.shuffle(&mut names);
        names.iter().for_each(|name| self.fire(name));
    }

    fn fire(&self, name: &str) {
        let mut world = self.world();
        let writes =
            (world.is_rough && world.random.u8(..3) == 0).then(|| world.random.usize(..14));
        let host = world.host(name);
        if host.has_timer && !host.is_off && !host.is_running_keywell {
            drop(world);
            self.rotate_until(name, writes).ok();
        }
    }

    fn node<'a>(&'a self, name: &'a str, writes: Option<usize>) -> Node<'a> {
        Node { cluster: self, name, writes: Cell::new(writes), is_dead: Cell::new(false) }
    }
}

struct Node<'a> {
    cluster: &'a Cluster,
    name: &'a str,
    writes: Cell<Option<usize>>,
    is_dead: Cell<bool>,
}

impl Node<'_> {
    /// A killed run changes nothing more, and the machine may have gone down with it.
    fn write(&self, change: impl FnOnce(&mut World) -> Result<()>) -> Result<()> {
        let mut world = self.cluster.world();
        if self.writes.get() == Some(0) && !self.is_dead.replace(true) {
            world.kills += 1;
            let has_joined =
                world.host(self.name).disk.state.as_ref().is_some_and(|it| it.installed.is_some());
            if has_joined && (world.random.bool() || world.host(self.name).server.is_none()) {
                world.reboot(self.name);
            }
        }
        if self.is_dead.get() {
            return Err(Problem::new(Reason::Refused, "killed", ""));
        }
        self.writes.set(self.writes.get().map(|left| left - 1));
        change(&mut world).inspect(|()| world.check())
    }

    fn on_disk(&self, change: impl FnOnce(&mut Disk)) -> Result<()> {
        self.write(|world| {
            change(&mut world.host(self.name).disk);
            Ok(())
        })
    }

    fn be_overtaken(&self) {
        if self.cluster.0.borrow().is_rough && self.cluster.world().random.bool() {
            self.cluster.tick();
        }
    }

    fn look(&self) -> Observed {
        let world = &*self.cluster.world();
        let server = |name: &str| {
            let running = world.hosts.get(name).and_then(|host| host.server.as_ref());
            running.map(api_server).ok_or_else(unavailable)
        };
        let peers = world.roster.nodes.keys().filter(|name| *name != self.name);
        let is_known = |name: &&String| !world.hosts[*name].signers.is_empty();
        Observed {
            now: time(world.now.cast_signed() + world.hosts[self.name].clock_error),
            hostname: self.name.to_owned(),
            roster: Read {
                value: world.roster.clone(),
                version: world.version.map(|it| it.to_string()),
            },
            own: server(self.name),
            peers: peers.map(|name| (name.clone(), server(name))).collect(),
            hosts: world.hosts.keys().filter(is_known).cloned().collect(),
            token_secrets: world.token_secrets.clone(),
            has_cluster_flags: Some(world.has_cluster_flags),
            outside: (!world.stack.is_down)
                .then(|| outside(world, self.name))
                .ok_or_else(unavailable),
        }
    }
}

impl Machine for Node<'_> {
    fn uptime(&self) -> Result<Uptime> {
        let world = self.cluster.world();
        let booted_at = world.hosts[self.name].booted_at;
        Ok(Uptime {
            boot: booted_at.to_string(),
            elapsed: Duration::from_secs(world.now - booted_at),
        })
    }

    fn new_key(&self) -> Result<KeyPair> {
        Ok(new_key())
    }

    fn save(&self, state: &State) -> Result<()> {
        self.on_disk(|disk| disk.state = Some(state.clone()))
    }

    fn write_key_files(&self, setup: &Setup) -> Result<()> {
        let disk = self.cluster.world().host(self.name).disk.clone();
        if disk.signing.as_ref() == Some(&setup.signer) && disk.accepted == setup.accepted {
            return Ok(());
        }
        self.on_disk(|disk| disk.accepted.clone_from(&setup.accepted))?;
        self.on_disk(|disk| disk.signing = Some(setup.signer.clone()))
    }

    async fn restart(&self, setup: &Setup) -> Result<()> {
        self.on_disk(|disk| disk.has_flags = setup.has_flags)?;
        let breakage = self.cluster.world().host(self.name).breakage.take();
        if breakage == Some(Breakage::NothingHappens) {
            return Err(unavailable());
        }
        self.write(|world| {
            assert_eq!(world.restarting, 0, "two servers restart at {}", world.now);
            world.restarting += 1;
            world.host(self.name).restarts += 1;
            world.host(self.name).server = None;
            world.pass(10);
            Ok(())
        })?;
        self.be_overtaken();
        let mut world = self.cluster.world();
        world.restarting -= 1;
        if breakage != Some(Breakage::ServerExits) {
            world.start_server(self.name);
        }
        breakage.map_or(Ok(()), |_| Err(unavailable()))
    }

    async fn is_serving(&self) -> bool {
        self.cluster.world().host(self.name).server.is_some()
    }

    async fn observe(&self, _: &State) -> Result<Observed> {
        let observed = self.look();
        if observed.roster.value.nodes.values().any(|node| node.is_due) {
            self.be_overtaken();
        }
        Ok(observed)
    }

    async fn apply(&self, step: &Step) -> Result<()> {
        self.write(|world| {
            match step.clone() {
                _ if step.is_outward() && world.stack.is_down => return Err(unavailable()),
                Step::Announce { version, .. }
                    if version != world.version.map(|it| it.to_string()) =>
                {
                    return Err(Problem::new(Reason::Conflict, "someone wrote first", ""));
                }
                Step::Announce { roster, .. } => {
                    world.version = (!roster.nodes.is_empty()).then(|| world.random.u64(..));
                    world.roster = roster;
                }
                Step::SetClusterFlags(are_on) => world.has_cluster_flags = are_on,
                Step::Publish(source) => {
                    drop(world.stack.nodes.insert(self.name.to_owned(), source))
                }
                Step::Retire(source) => {
                    drop((world.stack.nodes.remove(&source), world.stack.others.remove(&source)))
                }
                Step::HandBack(key) => {
                    drop(world.stack.others.insert(USUAL_SOURCE.to_owned(), key))
                }
                Step::ForgetHost(name) => world.host(&name).signers.clear(),
                Step::Unenrol => {
                    let host = world.host(self.name);
                    (host.disk, host.has_timer) =
                        (Disk { has_flags: host.disk.has_flags, ..Disk::default() }, false);
                }
            }
            world.sweep();
            Ok(())
        })
    }
}

fn api_server(Server { setup, started, stale_tokens }: &Server) -> ApiServer {
    ApiServer {
        issuer: URL.to_owned(),
        signer: setup.signer.fingerprint().clone(),
        accepted: setup.accepted.clone(),
        token_life: if setup.has_flags { Period::from_secs(CAP) } else { ApiServer::UNCAPPED },
        process: Process { started: started.to_string(), stale_tokens: *stale_tokens },
    }
}

fn outside(World { stack, .. }: &World, name: &str) -> Outside {
    let current = stack.published.iter().filter(|(_, (_, until))| until.is_none());
    let caching = Duration::from_secs(CACHE_FOR);
    let others =
        stack.others.iter().map(|(name, key)| (name.clone(), [key.fingerprint().clone()].into()));
    Outside {
        url: URL.to_owned(),
        retain: Period::from_secs(RETAIN),
        published: Ok(stack.published.keys().cloned().collect()),
        served: current
            .map(|(key, (since, _))| {
                (key.clone(), Served { since: time(since.cast_signed()), caching })
            })
            .collect(),
        revoked: stack.revoked.clone(),
        other_sources: others.collect(),
        node_sources: stack.nodes.keys().cloned().collect(),
        own_source: stack.nodes.get(name).cloned(),
        refusal: None,
    }
}

pub(super) fn time(seconds: i64) -> Timestamp {
    Timestamp::from_second(1_900_000_000 + seconds).unwrap()
}

fn unavailable() -> Problem {
    Problem::new(Reason::Unavailable, "no answer", "")
}
