//! Whether what the mint rules name is there.

use std::collections::BTreeMap;

use keywell_model::manifest::Manifest;
use keywell_model::state::{Lifecycle, Published};
use keywell_model::text::join;
use keywell_model::{Name, Problem, Reason};

use crate::io::Environment;

/// Why rules can take no token. An issuer that is named by its URL is not looked at.
pub(super) async fn dead(env: &Environment, manifest: Option<&Manifest>) -> Vec<Problem> {
    let Some(rules) = manifest.map(|it| &it.mint).filter(|rules| !rules.is_empty()) else {
        return Vec::new();
    };
    if !env.stack.has_mint {
        let message = "the manifest has mint rules, and the stack has no `mint`";
        return vec![Problem::new(Reason::InvalidStack, message, "deploy it with EnableMint=true")];
    }
    let mut sources = BTreeMap::<Name, Vec<&Name>>::new();
    for (name, rule) in rules {
        if let Ok(source) = rule.from.parse() {
            sources.entry(source).or_default().push(name);
        }
    }
    let mut problems = Vec::new();
    for (source, rules) in sources {
        let problem = match env.control.read::<Published>(&source).await {
            Ok(Some(record)) if record.value.keyring.lifecycle == Lifecycle::Active => continue,
            Ok(_) => Problem::new(
                Reason::NotFound,
                format!("this stack has no issuer `{source}`"),
                "correct `from`, or apply that issuer first",
            ),
            Err(problem) => problem,
        };
        problems.push(problem.about(format_args!("mint rule {}", join(rules))));
    }
    problems
}
