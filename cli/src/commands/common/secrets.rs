//! Keeps a secret that was typed as an argument out of error messages, which quote arguments.

use std::ffi::OsString;
use std::path::Path;

use keywell::base::{Error, Result};
use url::Url;

/// How the credentials of Tailscale, Vault and Grafana begin.
const PREFIXES: [&str; 5] = ["tskey-client-", "tskey-api-", "tskey-auth-", "hvs.", "glsa_"];

pub(crate) fn refuse_in(arguments: impl IntoIterator<Item = OsString>) -> Result<()> {
    let is_refused = |argument: &str| {
        let flag = argument.split_once('=').filter(|(flag, _)| flag.starts_with("--"));
        let value = flag.map_or(argument, |(_, value)| value);
        is_secret(value) && !Path::new(value).exists()
    };
    if arguments.into_iter().any(|argument| is_refused(&argument.to_string_lossy())) {
        return Err(Error::usage(
            "a token, a password or a private key is not taken on the command line",
            "name a file that holds it, or pipe it in; the shell's history may now hold it",
        ));
    }
    Ok(())
}

fn is_secret(text: &str) -> bool {
    // A JWT's payload follows a dot. `ZXlK` starts a JWT inside base64, as in a Kubernetes Secret.
    let is_jwt = text.contains(".eyJ") || (text.starts_with("ZXlK") && text.len() > 64);
    is_jwt
        || PREFIXES.iter().any(|prefix| text.starts_with(prefix))
        || text.contains("PRIVATE KEY-----")
        || Url::parse(text).is_ok_and(|url| url.password().is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_only_resembles_a_secret_is_taken() {
        let arguments = [
            "eyJzTtnLR6qxuXvcDgO0DTmYVlbMFXXJnDGkQyaNIu0",
            "ZXlKTtnLR6qxuXvcDgO0DTmYVlbMFXXJnDGkQyaNIu0",
            "deploy=repo:acme@1/site@2:*",
            "--context=admin:x@home",
            "--url=https://vault.example:8200",
        ];
        assert_eq!(refuse_in(arguments.map(OsString::from)), Ok(()));
    }
}
