//! The real [`Machine`]: this control plane node.

use std::path::Path;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use keywell_model::hash::random_id;
use keywell_model::keys::KeyFile;
use keywell_model::{Problem, Reason, Result, state};
use keywell_shared::io::http::Http;
use secrecy::SecretString;
use tokio::time::{Instant, sleep};

use super::aws::Aws;
use super::clock::Uptime;
use super::distribution::{Distribution, FlagsFile, KeyFiles, Restart, backup_of};
use super::flags::Flags;
use super::keys::{KeyPair, Setup};
use super::observed::Observed;
use super::orders::refuse;
use super::plan::{Step, USUAL_SOURCE};
use super::run::Machine;
use super::settings::Settings;
use super::state::State;
use super::{STATE_FILE, disk, systemd};
use crate::base::{ApiServer, Process, Progress, Roster, Waiting};
use crate::client::Issuer;
use crate::cluster::{Cluster, Read};

const POLL: Duration = Duration::from_millis(500);

pub(super) struct Host<'a> {
    pub settings: Settings,
    pub http: &'a Http,
    pub progress: &'a dyn Progress,
}

impl Machine for Host<'_> {
    fn uptime(&self) -> Result<Uptime> {
        disk::uptime()
    }

    fn new_key(&self) -> Result<KeyPair> {
        KeyPair::generate()
    }

    fn save(&self, state: &State) -> Result<()> {
        disk::write_private(Path::new(STATE_FILE), &String::from_utf8_lossy(&state::encode(state)))
    }

    /// The accepted keys go first: they have the old signer, and the old ones lack the new.
    fn write_key_files(&self, setup: &Setup) -> Result<()> {
        let distribution = &self.settings.distribution;
        let own = distribution.key_files();
        let original =
            if distribution.sets_flags() { distribution.original_files() } else { own.clone() };
        disk::write(&own.accepted, &setup.accepted_pem(), &original.accepted)?;
        disk::write(&own.signing, &setup.signer.private_pem, &original.signing)
    }

    async fn restart(&self, setup: &Setup) -> Result<()> {
        let (settings, limit) = (&self.settings, self.settings.restart_timeout);
        let _waiting = Waiting::start(self.progress, "restarting the API server");
        let old = self.server(&settings.server).await.ok().map(|(server, _)| server.process);
        self.write_flags(setup.has_flags)?;
        match settings.distribution.restart() {
            Restart::Kubelet => {}
            // k3s's unit has no time limit of its own.
            Restart::Unit(unit) => systemd::systemctl(&["restart", "--no-block", unit]).await?,
            Restart::Command(line) => systemd::execute("sh", &["-c", line], limit.into()).await?,
        }
        let deadline = Instant::now() + limit.into();
        let cause = loop {
            match self.new_server(old.as_ref()).await {
                Ok((server, token)) => return self.verify(setup, &server, &token).await,
                Err(problem) if Instant::now() >= deadline => break problem,
                Err(_) => sleep(POLL).await,
            }
        };
        // RKE2 keeps a server whose files are the same, as when a killed run had restarted it.
        match self.server(&settings.server).await {
            Ok((server, token)) if self.verify(setup, &server, &token).await.is_ok() => Ok(()),
            _ => Err(cause
                .about(format_args!("after {limit}"))
                .with_hint("read the API server's log, or raise --restart-timeout")),
        }
    }

    async fn is_serving(&self) -> bool {
        self.server(&self.settings.server).await.is_ok()
    }

    async fn observe(&self, state: &State) -> Result<Observed> {
        // In this order, every published key of a peer is in the roster already.
        let outside = self.aws().observe().await;
        let (cluster, roster) = self.door().await?;
        let look = async |url: &str| self.server(url).await.map(|(server, _)| server);
        let peers = roster.value.nodes.iter().filter(|(name, _)| **name != self.settings.name);
        let peers = peers.map(async |(name, member)| (name.clone(), look(&member.server).await));
        let (own, peers) = tokio::join!(look(&self.settings.server), join_all(peers));
        let mut hosts = cluster.server_hosts().await?;
        hosts.extend(cluster.control_plane_nodes().await?);
        // Listing them is dear in a large cluster.
        let has_original = state.former.iter().any(|former| former.kept.is_original);
        Ok(Observed {
            now: Timestamp::now(),
            hostname: disk::hostname()?,
            own,
            peers: peers.into_iter().collect(),
            hosts,
            token_secrets: if has_original { cluster.token_secrets().await? } else { Vec::new() },
            has_cluster_flags: self.has_cluster_flags(&cluster).await?,
            roster,
            outside,
        })
    }

    async fn apply(&self, step: &Step) -> Result<()> {
        let (aws, name) = (self.aws(), &self.settings.name);
        match step {
            Step::Announce { roster, version } => {
                self.door().await?.0.put_roster(roster, version.clone()).await
            }
            Step::SetClusterFlags(are_on) => {
                let flags = Flags::new(&self.settings, *are_on);
                self.door().await?.0.edit_kubeadm_config(|yaml| flags.in_kubeadm_config(yaml)).await
            }
            Step::ForgetHost(host) => self.door().await?.0.forget_server_host(host).await,
            Step::Publish(source) => {
                aws.as_source(name, async |it: Issuer<'_>| it.put_node_source(name, source).await)
                    .await
            }
            Step::Retire(source) => {
                aws.as_source(source, async |it: Issuer<'_>| it.delete_source(source).await).await
            }
            Step::HandBack(key) => {
                aws.as_source(USUAL_SOURCE, async |it: Issuer<'_>| {
                    it.put_key(USUAL_SOURCE, key.clone()).await
                })
                .await
            }
            Step::Unenrol => self.unenrol().await,
        }
    }
}

impl Host<'_> {
    pub(super) fn signer_on_disk(&self) -> Result<Option<KeyPair>> {
        let file = disk::read(&self.settings.distribution.key_files().signing)?;
        Ok(file.and_then(|text| KeyPair::read(text.as_bytes()).ok()))
    }

    pub(super) fn original(&self) -> Result<Setup> {
        let distribution = &self.settings.distribution;
        let mut files = distribution.original_files();
        if !distribution.sets_flags() && disk::read(&files.signing)?.is_none() {
            files = distribution.key_files();
        }
        let KeyFiles { signing, accepted } = &files;
        let signer = KeyPair::read(disk::require(signing)?.as_bytes());
        let signer = signer.map_err(|problem| problem.about(signing.display()))?;
        let others = KeyFile::read(disk::require(accepted)?.as_bytes());
        let others = others.map_err(|problem| problem.about(accepted.display()))?.keys;
        if !others.contains(&signer.public) {
            let message = format!("{} lacks the key of {}", accepted.display(), signing.display());
            return refuse(message, "put that key's public half there");
        }
        Ok(Setup { has_flags: false, ..Setup::new(&signer, &others) })
    }

    /// Copies the user's own files that keywell is going to write, unless it has done so before.
    pub(super) fn back_up(&self) -> Result<()> {
        let distribution = &self.settings.distribution;
        let KeyFiles { signing, accepted } = distribution.key_files();
        let files = match distribution.flags_file() {
            None => vec![accepted, signing],
            Some(FlagsFile::ClusterConfig(path)) => vec![path],
            // The kubelet would run a copy of a manifest.
            Some(FlagsFile::StaticPod(_) | FlagsFile::DropIn(_)) => Vec::new(),
        };
        for file in files {
            if let (Some(text), None) = (disk::read(&file)?, disk::read(&backup_of(&file))?) {
                disk::write(&backup_of(&file), &text, &file)?;
            }
        }
        Ok(())
    }

    pub(super) fn write_flags(&self, are_on: bool) -> Result<()> {
        let Some(file) = self.settings.distribution.flags_file() else { return Ok(()) };
        match self.with_flags(&file, are_on)? {
            Some(text) => disk::write(file.path(), &text, file.path()),
            None => disk::remove(file.path()),
        }
    }

    /// What the file would hold.
    pub(super) fn with_flags(&self, file: &FlagsFile, are_on: bool) -> Result<Option<String>> {
        let flags = Flags::new(&self.settings, are_on);
        let edited = match file {
            FlagsFile::StaticPod(path) => {
                flags.in_static_pod(&disk::require(path)?, &random_id()).map(Some)
            }
            FlagsFile::ClusterConfig(path) => {
                flags.in_k0s_config(disk::read(path)?.as_deref()).map(Some)
            }
            FlagsFile::DropIn(_) => flags.drop_in(),
        };
        edited.map_err(|problem| problem.about(file.path().display()))
    }

    fn aws(&self) -> Aws<'_> {
        Aws { settings: &self.settings, http: self.http, progress: self.progress }
    }

    /// This node's API server, or else the kubeconfig's, which may be a load balancer.
    async fn door(&self) -> Result<(Cluster, Read<Roster>)> {
        let through = async |server| {
            let cluster = Cluster::on_node(&self.settings.kubeconfig, server).await?;
            let roster = cluster.roster().await?;
            Ok::<_, Problem>((cluster, roster))
        };
        match through(Some(&self.settings.server)).await {
            Err(_) => through(None).await,
            own => own,
        }
    }

    async fn server(&self, url: &str) -> Result<(ApiServer, SecretString)> {
        Cluster::on_node(&self.settings.kubeconfig, Some(url)).await?.api_server().await
    }

    /// The old process goes on answering for up to a minute.
    async fn new_server(&self, old: Option<&Process>) -> Result<(ApiServer, SecretString)> {
        let (server, token) = self.server(&self.settings.server).await?;
        if old.is_some_and(|old| old.started == server.process.started) {
            return Err(Problem::new(Reason::Pending, "the old API server still runs", ""));
        }
        Ok((server, token))
    }

    async fn verify(&self, setup: &Setup, server: &ApiServer, token: &SecretString) -> Result<()> {
        let hint = "see that nothing else sets the API server's --service-account flags";
        if let Some(how) = setup.difference(server) {
            return refuse(format!("the API server {how}"), hint);
        }
        if setup.has_flags && server.token_life > self.settings.token_life {
            return refuse("the API server does not cap the life of tokens as it was told", hint);
        }
        // A peer that cannot be asked, or that lacks the key after a leak, is no cause to go back.
        let members = self.door().await.map(|(_, roster)| roster.value.nodes).unwrap_or_default();
        for (name, member) in members {
            let ask = async {
                let peer =
                    Cluster::on_node(&self.settings.kubeconfig, Some(&member.server)).await?;
                Ok::<_, Problem>(
                    peer.api_server().await?.0.accepts(&server.signer)
                        && !peer.takes_probe(token).await?,
                )
            };
            if ask.await == Ok(true) {
                let hint = "give all API servers the same --service-account-issuer flags";
                return refuse(
                    format!("{name} refuses this node's tokens, although it has the key"),
                    hint,
                );
            }
        }
        Ok(())
    }

    async fn has_cluster_flags(&self, cluster: &Cluster) -> Result<Option<bool>> {
        if self.settings.distribution != Distribution::Kubeadm {
            return Ok(None);
        }
        let Some(config) = cluster.kubeadm_config().await? else {
            let message =
                "the cluster has no ConfigMap kubeadm-config, so kubeadm does not manage it";
            return refuse(message, "name its distribution, or `other`");
        };
        let are_set = Flags::new(&self.settings, true).are_in_kubeadm_config(&config);
        are_set.map(Some).map_err(|problem| problem.about("the ConfigMap kubeadm-config"))
    }

    /// The state goes last, so that a run after a kill finishes this.
    async fn unenrol(&self) -> Result<()> {
        let distribution = &self.settings.distribution;
        let KeyFiles { signing, accepted } = if distribution.sets_flags() {
            distribution.key_files()
        } else {
            distribution.original_files()
        };
        [&signing, &accepted].into_iter().try_for_each(|file| disk::remove(file))?;
        systemd::remove_timer().await?;
        disk::remove(Path::new(STATE_FILE))
    }
}
