use std::path::PathBuf;
use std::time::Duration;

use keywell::base::{Error, Result, Waiting};
use keywell::node::{Distribution, Enrolment, Node, Pace, Request, Window};
use keywell_model::{Name, Period};
use tokio::time::{Instant, sleep};

use super::{explain, show};
use crate::commands::common::{Context, Exit, SignInArgs, USUAL_STACK, absolute, parse_source};
use crate::ui::caution;

const JOIN_POLL: Duration = Duration::from_secs(10);

/// Enrol this node, and start its timer
///
/// It shows what it will change, and asks. Run it again to change a setting: what you leave out
/// stays as it was. Without the sign-in flags it takes the ordinary AWS credentials, as on EC2.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  keywell node init home kubeadm --dry-run
  keywell node init home k3s --server https://10.0.0.11:6443 --window 02:00-04:00
  keywell node init home kubeadm --join --publish-ahead 15m   # before a new node's server starts")]
pub(super) struct Args {
    /// The issuer that the cluster signs as
    issuer: Name,
    /// What runs the API server
    distribution: Kind,
    /// The name of this node and of its source [default: the host's]
    #[arg(long, value_parser = parse_source)]
    name: Option<String>,
    /// Where peers reach this node's own API server [default: kubeadm's, or https://HOST:6443]
    #[arg(long, value_name = "URL", value_parser = parse_server)]
    server: Option<String>,
    /// An administrator's, with a client certificate [default: the distribution's]
    #[arg(long, value_name = "FILE", value_parser = absolute, required_if_eq("distribution", "other"))]
    kubeconfig: Option<PathBuf>,
    /// How long each key signs [default: 90d]
    #[arg(long, value_name = "DURATION")]
    rotate_every: Option<Period>,
    /// How long a key is published before it signs; at least `cacheFor` [default: 24h]
    #[arg(long, value_name = "DURATION")]
    publish_ahead: Option<Period>,
    /// The cap on requested tokens [default: the API server's, or 24h]
    #[arg(long, value_name = "DURATION")]
    max_token_life: Option<Period>,
    /// The longest life of a token from before the cap; the original key then goes by itself
    #[arg(long, value_name = "DURATION")]
    old_tokens_last: Option<Period>,
    /// When the API server may be restarted, such as 02:00-04:00, in UTC [default: any]
    #[arg(long, value_name = "FROM-TO")]
    window: Option<Window>,
    /// Undo a restart that takes longer [default: 5m]
    #[arg(long, value_name = "DURATION")]
    restart_timeout: Option<Period>,
    /// This node's API server has not started yet; wait until it may
    #[arg(long)]
    join: bool,
    /// Stop that wait after this long, with exit code 4; the timer carries on
    #[arg(long, value_name = "DURATION", default_value = "1h", requires = "join")]
    timeout: Period,
    /// Install no systemd timer
    #[arg(long)]
    no_timer: bool,
    /// For `other`: the file of --service-account-signing-key-file, which keywell takes over
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    signing_key_file: Option<PathBuf>,
    /// For `other`: the file of --service-account-key-file, likewise
    #[arg(long, value_name = "FILE", value_parser = absolute)]
    key_file: Option<PathBuf>,
    /// For `other`: a shell command that restarts the API server
    #[arg(long, value_name = "COMMAND")]
    restart: Option<String>,
    #[command(flatten)]
    sign_in: SignInArgs,
}

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
enum Kind {
    Kubeadm,
    K3s,
    Rke2,
    K0s,
    Other,
}

pub(super) async fn run(context: &Context, args: &Args, is_dry: bool) -> Result<Exit> {
    let (ui, http) = (&context.ui, context.http().await?);
    let request = args.request(context)?;
    if request.has_timer
        && request.sign_in.is_none()
        && request.profile.is_none()
        && std::env::var_os("AWS_ACCESS_KEY_ID").is_some()
    {
        let warning = "the timer does not get this shell's AWS credentials";
        ui.tell(crate::ui::spans![caution("warning"), ": ", warning]);
    }
    let enrolment = Enrolment::prepare(request, http, ui).await?;
    explain(ui, &enrolment.changes);
    if is_dry {
        return show(ui, &enrolment.node.preview(Pace::Routine).await?, "Would").map(enrolled);
    }
    ui.confirm("Go ahead?")?;
    let mut report = enrolment.commit().await?.run(Pace::Routine).await?;
    let deadline = Instant::now() + args.timeout.into();
    while !report.has_joined() && !report.has_fault() && Instant::now() + JOIN_POLL < deadline {
        let awaited = report.problems.first().map_or("waiting", |problem| &problem.message);
        let _waiting = Waiting::start(ui, awaited);
        sleep(JOIN_POLL).await;
        report = Node::open(http, ui)?.run(Pace::Routine).await?;
    }
    let exit = show(ui, &report, "Done")?;
    if args.join {
        ui.tell(if report.has_joined() {
            "Start this node's API server now."
        } else {
            "Do not start this node's API server yet: run this again."
        });
    }
    Ok(if report.has_joined() { enrolled(exit) } else { exit })
}

/// What the node waits for from here on is the timer's business.
fn enrolled(exit: Exit) -> Exit {
    if exit == Exit::NotReady { Exit::Fine } else { exit }
}

impl Args {
    fn request(&self, context: &Context) -> Result<Request> {
        let (distribution, globals) = (self.distribution()?, &context.globals);
        // The timer has none of this shell's variables.
        let variable = |name| std::env::var(name).ok().filter(|it| !it.is_empty());
        Ok(Request {
            issuer: self.issuer.clone(),
            is_joining: self.join,
            has_timer: !self.no_timer,
            name: self.name.clone(),
            server: self.server.clone(),
            kubeconfig: self.kubeconfig.clone(),
            rotate_every: self.rotate_every,
            publish_ahead: self.publish_ahead,
            token_life: self.max_token_life,
            old_tokens_last: self.old_tokens_last,
            window: self.window,
            restart_timeout: self.restart_timeout,
            stack: Some(globals.stack.clone()).filter(|stack| stack != USUAL_STACK),
            usual_stack: USUAL_STACK.to_owned(),
            region: globals
                .region
                .clone()
                .or(variable("AWS_REGION"))
                .or(variable("AWS_DEFAULT_REGION")),
            profile: globals.profile.clone().or(variable("AWS_PROFILE")),
            sign_in: self.sign_in.read(distribution.authority())?,
            distribution,
        })
    }

    fn distribution(&self) -> Result<Distribution> {
        let own = (self.signing_key_file.clone(), self.key_file.clone(), self.restart.clone());
        match (self.distribution, own) {
            (Kind::Kubeadm, (None, None, None)) => Ok(Distribution::Kubeadm),
            (Kind::K3s, (None, None, None)) => Ok(Distribution::K3s),
            (Kind::Rke2, (None, None, None)) => Ok(Distribution::Rke2),
            (Kind::K0s, (None, None, None)) => Ok(Distribution::K0s),
            (Kind::Other, (Some(signing_key_file), Some(key_file), Some(restart)))
                if signing_key_file != key_file =>
            {
                Ok(Distribution::Other { signing_key_file, key_file, restart })
            }
            _ => Err(Error::usage(
                "--signing-key-file, --key-file and --restart go together, and with `other` alone",
                "for `other`, give the API server two files that nothing else uses, and name both",
            )),
        }
    }
}

/// One spelling, since two nodes with the same address are a mistake.
fn parse_server(text: &str) -> Result<String, &'static str> {
    let url = url::Url::parse(text).ok().filter(|url| url.scheme() == "https" && url.path() == "/");
    url.map(|url| url.origin().ascii_serialization()).ok_or("write it as https://HOST:PORT")
}
