//! A node's report as text.

use jiff::Timestamp;
use keywell::base::{moment, relative};
use keywell::node::Report;
use keywell_model::keys::Fingerprint;

use crate::ui::{Text, accent, bad, caution, good, spans};

pub(super) fn render(report: &Report, steps_heading: &str, now: Timestamp) -> Text {
    let short = |key: Option<&Fingerprint>| key.map_or("-".to_owned(), |key| format!("{key:.8}…"));
    let rows = report.nodes.iter().map(|node| {
        let server = match (node.ready, &node.signing) {
            (true, _) => good("ready"),
            (false, None) => accent("joining"),
            (false, Some(_)) => bad("down"),
        };
        let own = if node.name == report.node { "this node" } else { "" };
        spans![&node.name, server, short(node.signing.as_ref()), short(node.next.as_ref()), own]
    });
    let mut text = match report.nodes[..] {
        [] => format!("{} is no longer enrolled.", report.node).into(),
        _ => Text::listing(&["NODE", "SERVER", "SIGNS WITH", "NEXT"], rows),
    };
    if let Some(at) = report.rotates_at.filter(|&at| at > now) {
        text.gap();
        text.push(format!(
            "This node's next key takes over {}, at {}.",
            relative(at, now),
            moment(at)
        ));
    }
    let mut former = Vec::from_iter(report.nodes.iter().flat_map(|node| &node.former));
    former.sort_by_key(|key| &key.fingerprint);
    former.dedup_by_key(|key| &key.fingerprint);
    let former = former.into_iter().map(|key| {
        let kind = if key.original { "original" } else { "" };
        spans![short(Some(&key.fingerprint)), format!("since {}", key.kept_by), caution(kind)]
    });
    text.section("Still accepted", former);
    text.section(steps_heading, report.steps.iter().map(|step| spans![step]));
    text.gap();
    for problem in &report.problems {
        let label = if problem.reason.is_transient() { caution("not ready") } else { bad("error") };
        text.push(spans![label, ": ", &problem.message]);
        if !problem.hint.is_empty() {
            text.push(spans![accent("hint"), ": ", &problem.hint]);
        }
    }
    text
}
