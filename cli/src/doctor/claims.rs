//! What a token shows by itself: its algorithm, claims, times and issuer.

use jiff::Timestamp;
use keywell_shared::party::Kind;
use keywell_shared::party::aws::DEFAULT_AUDIENCE as AWS_AUDIENCE;
use serde_json::Value;
use strum::EnumMessage;
use url::Url;

use super::address::{Reach, web_url};
use super::check::Check;
use super::difference::{aside, quote, quote_all};
use super::token::Token;

const LEGACY_ISSUER: &str = "kubernetes/serviceaccount";
const TIMES: [&str; 3] = ["iat", "nbf", "exp"];
/// How far AWS STS lets a clock be off. Vault allows less.
const STS_LEEWAY: i64 = 300;
/// Less than any verifier minds.
const HARMLESS_SKEW: i64 = 30;

/// The checks that need nothing but the token.
pub(super) fn judge(token: &Token, now: Timestamp) -> Vec<Check> {
    if token.text("iss") == Some(LEGACY_ISSUER) {
        return vec![token.form(), legacy()];
    }
    let mut checks = vec![token.form(), algorithm(token), required(token)];
    checks.extend(lifetime(token, now.as_second()));
    checks.extend(audience(token));
    checks.extend(for_sts(token).into_iter().map(|check| check.rule_of(Kind::Aws)));
    checks.into_iter().map(Check::inferred).collect()
}

/// Judges `iss`, and gives it back if its documents should be fetched. `expected` is the URL of
/// the keywell issuer that was named.
pub(super) fn issuer<'a>(
    token: &'a Token,
    expected: Option<&str>,
) -> (Option<Check>, Option<&'a str>) {
    let Some(iss) = token.text("iss").filter(|iss| *iss != LEGACY_ISSUER) else {
        return (None, None);
    };
    let fail = |what, hint| Some(bad_issuer(iss, what, hint));
    if let Some(expected) = expected.filter(|expected| *expected != iss) {
        let what = format!("is not {}{}", quote(expected), aside(iss, expected));
        return (Some(not_first(token, &what, Some(expected))), None);
    }
    let Some(url) = web_url(iss) else {
        let hint = "set the issuer to its full URL, with https://";
        return (fail("is not an https URL", hint), None);
    };
    let reach = Reach::of(&url);
    let may_be_limited = expected.is_some() || reach == Reach::Loopback;
    if !may_be_limited && let Some(limit) = reach.get_message() {
        let is_public = |url: Url| url.scheme() == "https" && Reach::of(&url) == Reach::Public;
        // By default a token's audiences are all of the API server's issuers.
        let audiences = token.texts("aud");
        let public = audiences.iter().copied().find(|aud| Url::parse(aud).is_ok_and(is_public));
        let listed = if audiences.contains(&iss) { public } else { None };
        let what = format!("is {limit}, so no outside verifier can fetch its keys");
        return (Some(not_first(token, &what, listed)), None);
    }
    if iss.contains(|c: char| c.is_whitespace() || c == ',') {
        let hint = "remove it; to list several issuers, repeat --service-account-issuer";
        return (fail("holds white space or a comma", hint), None);
    }
    if url.query().is_some() || url.fragment().is_some() || url.authority().contains('@') {
        return (fail("has a query, a fragment or a user name", "use a plain https URL"), None);
    }
    if iss.contains("/.well-known/") {
        let hint = "cut the issuer off before /.well-known/, which verifiers add themselves";
        return (fail("names a document, not the issuer", hint), None);
    }
    if url.scheme() != "https" {
        let hint = "serve it over https; S3 website endpoints cannot, so use the bucket's own URL";
        let check = fail("does not start with https://, which verifiers require", hint);
        return (check, Some(iss));
    }
    (Some(Check::pass("issuer", quote(iss))), Some(iss))
}

/// The failed check, if the token names another issuer than `expected`.
pub(super) fn other_issuer(token: &Token, expected: &str, hint: &str) -> Option<Check> {
    let iss = token.text("iss").filter(|iss| *iss != expected)?;
    Some(bad_issuer(iss, &format!("is not {}{}", quote(expected), aside(iss, expected)), hint))
}

fn bad_issuer(iss: &str, what: &str, hint: &str) -> Check {
    Check::fail("issuer", format!("the token's issuer {} {what}", quote(iss)), hint)
}

fn not_first(token: &Token, what: &str, public: Option<&str>) -> Check {
    let iss = token.text("iss").unwrap_or_default();
    if !token.subject().starts_with("system:serviceaccount:") {
        return bad_issuer(iss, what, "have the token issued under the public issuer's URL");
    }
    let place = match public {
        Some(public) if token.texts("aud").contains(&public) => "is listed, but is not the first",
        _ => "is absent, or is not the first",
    };
    let hint = format!(
        "only the first flag goes into new tokens: put --service-account-issuer={} before \
         --service-account-issuer={iss} on every API server, then get a fresh token; \
         `keywell snippet` prints the change",
        public.unwrap_or("<public URL>")
    );
    bad_issuer(iss, &format!("{what}: the public issuer {place} --service-account-issuer"), &hint)
}

fn legacy() -> Check {
    let message = format!(
        "this is a legacy service account token from a Secret: its issuer is `{LEGACY_ISSUER}`, \
         and it has no audience and no expiry"
    );
    let hint = "use a projected token with an audience, or \
                `kubectl create token NAME -n NAMESPACE --audience AUDIENCE`";
    Check::fail("claims", message, hint)
}

fn algorithm(token: &Token) -> Check {
    const HINT: &str = "have the issuer sign with RS256 or ES256";
    let alg = token.algorithm();
    let message = match alg {
        _ if alg.eq_ignore_ascii_case("none") || token.signed().1.is_empty() => {
            format!("the token is unsigned (alg {})", quote(alg))
        }
        "RS256" | "RS384" | "RS512" | "ES256" | "ES384" | "ES512" => {
            return Check::pass("algorithm", alg);
        }
        "HS256" | "HS384" | "HS512" => {
            format!("{alg} uses a shared secret, which no published key can verify")
        }
        _ => {
            let message = format!("{} is not accepted by AWS STS, nor verified here", quote(alg));
            return Check::fail("algorithm", message, HINT).rule_of(Kind::Aws);
        }
    };
    Check::fail("algorithm", message, HINT)
}

fn required(token: &Token) -> Check {
    let is_missing = |claim: &&str| match *claim {
        "aud" => token.texts(claim).is_empty(),
        "exp" => token.claim(claim).is_none(),
        _ => token.text(claim).is_none(),
    };
    let missing: Vec<_> = ["iss", "sub", "aud", "exp"].into_iter().filter(is_missing).collect();
    if missing.is_empty() {
        return Check::pass("claims", format!("subject {}", quote(token.subject())));
    }
    let hint = "verifiers need an issuer, a subject, an audience and an expiry: \
                use an OIDC ID token or a projected service account token";
    Check::fail("claims", format!("the token has no usable {} claim", quote_all(missing)), hint)
}

/// What AWS STS asks of a token, and other parties do not.
fn for_sts(token: &Token) -> Vec<Check> {
    let mut checks = Vec::new();
    if token.claim("iat").is_none() {
        let message = "the token has no `iat` claim, which AWS STS needs";
        checks.push(Check::fail("claims", message, "have the issuer add the issue time"));
    }
    let is_fraction = |claim: &&str| token.claim(claim).is_some_and(Value::is_f64);
    if let Some(claim) = TIMES.into_iter().find(is_fraction) {
        let message = format!("`{claim}` is not a whole number of seconds, which AWS STS needs");
        checks.push(Check::fail("lifetime", message, "have the issuer write times as integers"));
    }
    for (what, length, limit) in
        [("token", token.expose().len(), 20_000), ("subject", token.subject().len(), 255)]
    {
        if length > limit {
            let message = format!("the {what} has {length} characters, and AWS STS takes {limit}");
            checks.push(Check::fail("claims", message, "have the issuer put less in it"));
        }
    }
    checks
}

fn lifetime(token: &Token, now: i64) -> Option<Check> {
    const NAME: &str = "lifetime";
    const CLOCKS: &str = "synchronise the clocks of the issuer and of this machine";
    // No time in seconds is this large before the year 5000.
    const MILLISECONDS: i64 = 100_000_000_000;
    let seconds = |claim: &str| token.claim(claim).and_then(Value::as_f64).map(|at| at as i64);
    let is_malformed = |claim: &&str| {
        token.claim(claim).is_some()
            && !seconds(claim).is_some_and(|at| (0..MILLISECONDS).contains(&at))
    };
    if let Some(claim) = TIMES.into_iter().find(is_malformed) {
        let message = format!("`{claim}` is not a number of seconds since 1970");
        let hint = "have the issuer write times as integers: no string, and no milliseconds";
        return Some(Check::fail(NAME, message, hint));
    }
    let left = seconds("exp")? - now;
    let starts =
        ["iat", "nbf"].into_iter().filter_map(|claim| Some((seconds(claim)? - now, claim)));
    let (early, claim) = starts.max().unwrap_or((0, "iat"));
    let too_early =
        || format!("the token is not valid yet: `{claim}` is {} in the future", span(early));
    Some(if left <= 0 {
        let hint = "get a fresh one; a workload must read its token file again for each exchange. \
                    If this one is fresh, a clock is wrong";
        Check::fail(NAME, format!("the token expired {} ago", span(-left)), hint)
    } else if early > STS_LEEWAY {
        Check::fail(NAME, too_early(), CLOCKS)
    } else if early > HARMLESS_SKEW {
        Check::warn(NAME, too_early(), format!("{CLOCKS}; AWS allows 5m of skew, and Vault less"))
    } else {
        Check::pass(NAME, format!("expires in {}", span(left)))
    })
}

fn audience(token: &Token) -> Option<Check> {
    const NAME: &str = "audience";
    let audiences = token.texts("aud");
    let listed = quote_all(&audiences);
    let is_misspelt = |aud: &str| {
        aud != AWS_AUDIENCE
            && (aud.contains(AWS_AUDIENCE) || strsim::levenshtein(aud, AWS_AUDIENCE) <= 3)
    };
    Some(match audiences[..] {
        [] => return None,
        [_, _, ..] if token.text("azp").is_none() => {
            let message = format!(
                "the token has several audiences ({listed}) and no `azp`, which AWS STS refuses"
            );
            let hint = "give each party a projected token of its own, with one audience";
            Check::fail(NAME, message, hint).rule_of(Kind::Aws)
        }
        [only] if is_misspelt(only) => Check::warn(
            NAME,
            format!("{listed} is not AWS's usual `{AWS_AUDIENCE}`{}", aside(only, AWS_AUDIENCE)),
            "the token, the IAM provider and the trust policy must agree; --role-arn compares them",
        ),
        [only] if token.text("iss") == Some(only) => {
            let what = "is the issuer itself, as in the token that is meant for the API server";
            let hint = "ask for a token with the party's audience";
            Check::warn(NAME, format!("{listed} {what}"), hint)
        }
        _ => Check::pass(NAME, listed),
    })
}

/// A length of time, in its largest sensible unit.
pub(super) fn span(seconds: i64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::fixtures::{ISSUER, NOW, findings, now, token, token_with};
    use super::*;

    #[test]
    fn a_sound_token_has_no_findings() {
        let token = token(json!({"aud": ["a", "b"], "azp": "a", "nbf": NOW + HARMLESS_SKEW}));
        assert_eq!(findings(judge(&token, now())), "");
    }

    #[test]
    fn flaws_in_a_token() {
        let by_claims = [
            json!({"iss": LEGACY_ISSUER, "aud": null, "exp": null}),
            json!({"sub": "", "exp": null}),
            json!({"exp": NOW}),
            json!({"exp": (NOW + 60) * 1000}),
            json!({"exp": i64::MIN}),
            json!({"iat": 1.5}),
            json!({"nbf": NOW + STS_LEEWAY}),
            json!({"iat": NOW + STS_LEEWAY + 1}),
            json!({"aud": [AWS_AUDIENCE, "k3s"]}),
            json!({"aud": [ISSUER, "k3s"]}),
            json!({"aud": "sts.amazon.com"}),
            json!({"aud": ISSUER}),
        ]
        .map(token);
        let by_header =
            ["none", "HS256", "PS256"].map(|alg| token_with(json!({"alg": alg}), json!({})));
        let tokens = by_claims.iter().chain(&by_header);
        insta::assert_snapshot!(findings(tokens.flat_map(|token| judge(token, now()))));
    }

    #[test]
    fn an_unusable_issuer_is_explained_and_not_fetched() {
        const INTERNAL: &str = "https://kubernetes.default.svc";
        let checks = [
            (json!({"iss": INTERNAL}), None),
            (json!({"iss": INTERNAL, "aud": [INTERNAL, ISSUER]}), None),
            (json!({"iss": INTERNAL}), Some(ISSUER)),
            (json!({"iss": format!("{ISSUER}/")}), Some(ISSUER)),
            (json!({"iss": "https://10.0.0.5:6443", "sub": "build"}), None),
            (json!({"iss": "id.example/home"}), None),
            (json!({"iss": format!("{ISSUER},{INTERNAL}")}), None),
            (json!({"iss": format!("{ISSUER}?v=1")}), None),
            (json!({"iss": format!("{ISSUER}/.well-known/openid-configuration")}), None),
            (json!({"iss": "s3://bucket"}), None),
        ]
        .map(|(claims, expected)| {
            let token = token(claims);
            let (check, fetch) = issuer(&token, expected);
            assert_eq!(fetch, None);
            check.unwrap()
        });
        insta::assert_snapshot!(findings(checks));
    }
}
