//! A served key set, the token's key in it, and the signature.

use aws_lc_rs::signature::{
    RSA_PKCS1_2048_8192_SHA384, RSA_PKCS1_2048_8192_SHA512, RsaPublicKeyComponents,
};
use keywell_model::keys::PublicKey;
use keywell_model::text::base64;
use keywell_shared::party::Kind;
use serde::Deserialize;
use serde_json::Value;

use super::check::{Check, Outcome};
use super::difference::{aside, quote, quote_all};
use super::token::Token;
use crate::base::count;

const PUBLISH: &str =
    "publish the signer's public key; for a keywell issuer, run `keywell keys push`";
/// How many keys of one type AWS STS reads.
const MAX_KEYS: usize = 100;

pub(super) fn judge(set: &Value, token: Option<&Token>) -> Vec<Check> {
    let keys: Vec<_> = set["keys"].as_array().into_iter().flatten().map(Jwk).collect();
    if keys.is_empty() {
        return vec![no_keys(set)];
    }
    let mut checks = vec![overall(&keys)];
    let Some(token) = token else {
        checks.extend(keys.iter().flat_map(|key| key.flaws(Outcome::Warn)));
        return checks;
    };
    let (check, key) = select(&keys, token);
    checks.push(check);
    if let Some(key) = key {
        checks.extend(key.flaws(Outcome::Fail));
        checks.push(signature(key, &keys, token));
    }
    checks
}

/// One member of `keys`, as it is served.
#[derive(Clone, Copy)]
struct Jwk<'a>(&'a Value);

impl<'a> Jwk<'a> {
    fn text(self, member: &str) -> Option<&'a str> {
        self.0[member].as_str().filter(|text| !text.is_empty())
    }

    fn label(self) -> String {
        self.text("kid")
            .map_or("the key with no `kid`".to_owned(), |kid| format!("key {}", quote(kid)))
    }

    /// The key's numbers alone, whatever else is wrong with it.
    fn public(self) -> serde_json::Result<PublicKey> {
        let members = ["kty", "crv", "n", "e", "x", "y"].map(|name| (name, self.0[name].clone()));
        PublicKey::deserialize(Value::from_iter(members))
    }

    fn number(self, member: &str) -> Vec<u8> {
        let number = self.text(member).and_then(base64).unwrap_or_default();
        number.into_iter().skip_while(|&byte| byte == 0).collect()
    }

    fn signed(self, token: &Token) -> bool {
        let (message, signature) = token.signed();
        let with_rsa = |parameters| {
            let key = RsaPublicKeyComponents { n: self.number("n"), e: self.number("e") };
            key.verify(parameters, message, signature).is_ok()
        };
        match token.algorithm() {
            // keywell never publishes keys for these two, but other issuers do.
            "RS384" => with_rsa(&RSA_PKCS1_2048_8192_SHA384),
            "RS512" => with_rsa(&RSA_PKCS1_2048_8192_SHA512),
            alg => self
                .public()
                .is_ok_and(|key| key.algorithm().as_str() == alg && key.verify(message, signature)),
        }
    }

    /// What makes verifiers pass over this key.
    fn flaws(self, outcome: Outcome) -> Vec<Check> {
        const NAME: &str = "key";
        let label = self.label();
        let mut checks = Vec::new();
        let flaw = |outcome, what: &str, hint: &str| {
            Check::new(outcome, NAME, format!("{label} {what}"), hint).inferred()
        };
        // Other verifiers know Ed25519 too.
        if let Some(error) = self.public().err().filter(|_| self.0["kty"] != "OKP") {
            let hint = "`keywell keys inspect FILE --json` prints a sound key set";
            checks.push(flaw(outcome, &format!("is unusable: {error}"), hint));
        }
        if self.0.get("key_ops").is_some() {
            let (what, hint) = (
                "has `key_ops`, and AWS STS refuses any key that does",
                "remove `key_ops`, and keep `use: sig`",
            );
            checks.push(flaw(outcome, what, hint).rule_of(Kind::Aws));
        }
        if let Some(usage) = self.text("use").filter(|usage| *usage != "sig") {
            let what = format!("has `use` {}, so AWS STS verifies nothing with it", quote(usage));
            checks.push(flaw(outcome, &what, "set `use` to `sig`").rule_of(Kind::Aws));
        }
        if let Some(certificate) = self.0["x5c"][0].as_str() {
            let number = [self.number("n"), self.number("x")].concat();
            let der = base64(certificate).unwrap_or_default();
            if !number.is_empty() && !der.windows(number.len()).any(|window| window == number) {
                checks.push(flaw(
                    outcome,
                    "has an `x5c` certificate for another key",
                    "remove `x5c`",
                ));
            }
        }
        let mut numbers = ["n", "e", "x", "y"].into_iter().filter_map(|member| self.text(member));
        let rewrite = "write each number as RFC 7518 says; `keywell keys inspect FILE --json` does";
        if numbers.clone().any(|number| number.contains(['+', '/'])) {
            checks.push(flaw(outcome, "has numbers in standard base64, not base64url", rewrite));
        } else if numbers.any(|number| number.ends_with('='))
            || self.text("n").and_then(base64).is_some_and(|n| n.starts_with(&[0]))
        {
            checks.push(flaw(
                Outcome::Warn,
                "has padded numbers, which strict verifiers refuse",
                rewrite,
            ));
        }
        checks
    }
}

fn no_keys(set: &Value) -> Check {
    const WRAP: &str = "a key set is an object: {\"keys\": [ … ]}";
    let (message, hint) = if set["keys"].is_array() {
        ("the key set is empty: it has no keys", PUBLISH)
    } else if set.get("kty").is_some() {
        ("the document is one bare key, with no `keys` list", WRAP)
    } else if set.get("jwks_uri").is_some() {
        ("`jwks_uri` leads to a discovery document, with no `keys` list", "point it at the key set")
    } else {
        ("the document has no `keys` list", WRAP)
    };
    Check::fail("key-set", message, hint)
}

fn overall(keys: &[Jwk]) -> Check {
    const NAME: &str = "key-set";
    let is_private = |key: &&Jwk| ["d", "p", "k"].iter().any(|member| key.text(member).is_some());
    if let Some(key) = keys.iter().find(is_private).map(|key| key.label()) {
        let flaw = "is published with its private part, so anyone can sign with it";
        let hint = "replace that key at once, and publish only public keys";
        return Check::fail(NAME, format!("{key} {flaw}"), hint);
    }
    for kind in ["RSA", "EC"] {
        let number = keys.iter().filter(|key| key.0["kty"] == kind).count();
        if number > MAX_KEYS {
            let message = format!(
                "the key set has {number} {kind} keys, and AWS STS takes at most {MAX_KEYS}"
            );
            return Check::fail(NAME, message, "remove the keys that no longer sign")
                .rule_of(Kind::Aws);
        }
    }
    Check::pass(NAME, count(keys.len(), "key"))
}

/// Picks the key that a verifier would use for the token.
fn select<'a>(keys: &[Jwk<'a>], token: &Token) -> (Check, Option<Jwk<'a>>) {
    const NAME: &str = "key-id";
    let Some(kid) = token.kid() else {
        let hint = "have the signer name its key in the header";
        if let [only] = keys {
            let message = "the token has no `kid`, which works only while there is one key";
            return (Check::warn(NAME, message, hint), Some(*only));
        }
        let message = format!(
            "the token has no `kid`, which AWS STS needs to choose among {} keys",
            keys.len()
        );
        let signer = keys.iter().copied().find(|key| key.signed(token));
        let check = Check::fail(NAME, message, hint);
        return (if signer.is_some() { check.rule_of(Kind::Aws) } else { check }, signer);
    };
    let named: Vec<_> = keys.iter().copied().filter(|key| key.text("kid") == Some(kid)).collect();
    // Most verifiers try them all.
    let Some(&key) =
        named.iter().max_by_key(|key| (key.signed(token), key.text("use") != Some("enc")))
    else {
        return (unpublished(keys, kid, token), None);
    };
    if named.iter().any(|other| other.0 != key.0) {
        let times =
            if named.len() == 2 { "twice".to_owned() } else { format!("{} times", named.len()) };
        let message = format!(
            "duplicate `kid`: {} is listed {times}, and AWS STS reads only the last",
            quote(kid)
        );
        let is_last = named.last().is_some_and(|last| last.0 == key.0);
        let outcome = if is_last { Outcome::Warn } else { Outcome::Fail };
        let check =
            Check::new(outcome, NAME, message, "list each key once, under an ID of its own");
        return (check.rule_of(Kind::Aws), Some(key));
    }
    (Check::pass(NAME, quote(kid)), Some(key))
}

fn unpublished(keys: &[Jwk], kid: &str, token: &Token) -> Check {
    let Some(signer) = keys.iter().find(|key| key.signed(token)) else {
        let (kid, published) =
            (quote(kid), quote_all(keys.iter().filter_map(|key| key.text("kid"))));
        let message = format!(
            "the token is signed with key {kid}, which is not published; the published key IDs are {published}"
        );
        let causes =
            "Each API server may have a key of its own, and a cache may still hold an old set";
        return Check::fail("key-id", message, format!("{PUBLISH}. {causes}"));
    };
    let published = match signer.text("kid") {
        Some(other) => format!("under the `kid` {}{}", quote(other), aside(kid, other)),
        None => "with no `kid`".to_owned(),
    };
    let message =
        format!("the token names key {}, and that key is published {published}", quote(kid));
    let hint = "publish it under the token's key ID; Kubernetes' is the SHA-256 of the public key's \
                DER, not the RFC 7638 thumbprint";
    Check::fail("key-id", message, hint)
}

fn signature(key: Jwk, keys: &[Jwk], token: &Token) -> Check {
    const NAME: &str = "signature";
    let (label, alg) = (key.label(), token.algorithm());
    if let Some(own) = key.text("alg").filter(|own| *own != alg) {
        let (alg, own) = (quote(alg), quote(own));
        let message = format!("the token's algorithm is {alg}, but {label} has `alg` {own}");
        return Check::fail(NAME, message, "publish the key with the algorithm that it signs with")
            .inferred();
    }
    if key.signed(token) {
        return Check::pass(NAME, "valid");
    }
    let bytes = token.signed().1;
    let length = match alg {
        "RS256" | "RS384" | "RS512" => key.number("n").len(),
        "ES256" => 64,
        "ES384" => 96,
        "ES512" => 132,
        _ => return Check::skip(NAME, "keywell cannot verify its algorithm", ""),
    };
    let (why, hint) = if let Some(signer) = keys.iter().find(|key| key.signed(token)) {
        let hint = "publish each key under the ID that its tokens name";
        (format!("{} signed it", signer.label()), hint)
    } else if alg.starts_with("RS") != (key.0["kty"] == "RSA") {
        (format!("that type of key cannot sign {alg}"), PUBLISH)
    } else if alg.starts_with("ES") && bytes.len() > length && bytes.starts_with(&[0x30]) {
        let hint = "a JWT holds r and s side by side: convert what KMS or OpenSSL gives";
        ("it is in DER".to_owned(), hint)
    } else if bytes.len() != length {
        let hint = "copy the whole token again; if it is whole, another key signed it";
        (format!("it has {} bytes, not {length}", bytes.len()), hint)
    } else {
        ("another key signed under the same ID, or the token was changed".to_owned(), PUBLISH)
    };
    Check::fail(NAME, format!("the signature does not verify with {label}: {why}"), hint)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::fixtures::{findings, other_jwk, signing_jwk, token, token_with};
    use super::*;

    #[test]
    fn other_keys_and_exact_copies_do_no_harm() {
        let signer = signing_jwk(json!({"use": "sig", "alg": "ES256"}));
        let set =
            json!({"keys": [other_jwk("b"), {"kty": "OKP", "use": "enc"}, 7, signer, signer]});
        let checks = judge(&set, Some(&token(json!({}))));
        assert_eq!(checks.last(), Some(&Check::pass("signature", "valid")));
        assert_eq!(findings(checks), "");
    }

    #[test]
    fn flaws_in_a_key_set() {
        let signer = signing_jwk(json!({}));
        let with = |changes| json!({"keys": [signing_jwk(changes)]});
        let sets = [
            json!({"keys": []}),
            json!({"keys": null}),
            signer.clone(),
            json!({"keys": vec![signer.clone(); 101]}),
            json!({"keys": [other_jwk("b"), other_jwk("c")]}),
            json!({"keys": [other_jwk("a")]}),
            json!({"keys": [signer, other_jwk("a")]}),
            json!({"keys": [other_jwk("a"), signing_jwk(json!({"kid": "b"}))]}),
            with(json!({"kid": "thumbprint"})),
            with(json!({"kid": null})),
            with(json!({"key_ops": ["verify"]})),
            with(json!({"use": "enc"})),
            with(json!({"alg": "RS256"})),
            with(json!({"x5c": ["MIIB"]})),
            with(json!({"d": "secret"})),
            with(json!({"x": format!("{}=", signer["x"].as_str().unwrap())})),
            with(json!({"y": null})),
        ];
        let sound = token(json!({}));
        let mut verdicts = sets.map(|set| findings(judge(&set, Some(&sound)))).to_vec();
        let unnamed = token_with(json!({"kid": null}), json!({}));
        let cut = Token::parse(&sound.expose()[..sound.expose().len() - 6]).unwrap();
        verdicts.extend([
            findings(judge(&with(json!({})), Some(&unnamed))),
            findings(judge(&json!({"keys": [signer, other_jwk("b")]}), Some(&unnamed))),
            findings(judge(&with(json!({})), Some(&cut))),
        ]);
        insta::assert_snapshot!(verdicts.join("\n"));
    }
}
