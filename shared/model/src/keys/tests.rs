//! Whole files, through the readers' public entry points.

use std::sync::LazyLock;

use aws_lc_rs::encoding::{AsDer, EcPrivateKeyRfc5915Der};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use der::asn1::AnyRef;
use der::{Decode, Encode, Tag};
use proptest::prelude::*;
use serde_json::json;

use super::file::MAX_FILE_BYTES;
use super::testing::{TestKey, encodings};
use super::*;
use crate::testing::{mangled, seeded};

static RSA: LazyLock<TestKey> = LazyLock::new(|| TestKey::new(Algorithm::Rs256));
static EC: LazyLock<TestKey> = LazyLock::new(TestKey::ec);

#[test]
fn a_published_key_has_only_its_public_members() {
    for (key, members) in [(&RSA, "alg e kid kty n use"), (&EC, "alg crv kid kty use x y")] {
        let extra = json!({"key_ops": ["verify"], "x5c": ["AA"], "d": "AQ", "kid": "served"});
        let file = read(jwk_with(key, extra).to_string());
        assert!(file.had_private);
        let published = json!(file.keys[0]);
        let mut names: Vec<_> = published.as_object().unwrap().keys().cloned().collect();
        names.sort();
        assert_eq!(names.join(" "), members);
        assert_eq!(published["kid"], "served");
        assert_eq!(file.keys[0].fingerprint(), key.public().fingerprint());
        assert_eq!(serde_json::from_value::<PublicKey>(published).unwrap(), file.keys[0]);
    }
}

#[test]
fn every_public_form_gives_the_same_keys() {
    for (form, bytes) in public_files() {
        let file = KeyFile::read(&bytes).unwrap_or_else(|problem| panic!("{form}: {problem}"));
        assert_eq!(file.keys, [RSA.public(), EC.public()], "{form}");
        assert!(!file.had_private, "{form}");
    }
}

#[test]
fn each_der_structure_gives_its_public_key() {
    let info = RSA.spki_der();
    let info = spki::SubjectPublicKeyInfoRef::from_der(&info).unwrap();
    let public = [
        ("RSA PUBLIC KEY", info.subject_public_key.raw_bytes().to_vec(), &RSA),
        ("PUBLIC KEY", EC.spki_der(), &EC),
        ("CERTIFICATE", certificate(&RSA), &RSA),
    ];
    for (label, der, key) in public.into_iter().chain(private_structures()) {
        for bytes in [armour(label, &der).into_bytes(), BASE64_STANDARD.encode(&der).into(), der] {
            let file = KeyFile::read(&bytes).unwrap_or_else(|problem| panic!("{label}: {problem}"));
            assert_eq!(file.keys, [key.public()], "{label}");
            assert_eq!(file.had_private, label.contains("PRIVATE"), "{label}");
        }
    }
}

#[test]
fn several_private_keys_give_their_public_halves() {
    let file = read(private_pem());
    assert_eq!(file.keys, [RSA.public(), EC.public()]);
    assert!(file.had_private);
}

#[test]
fn numbers_are_brought_to_their_standard_width() {
    let number = |key: &TestKey, name: &str| {
        BASE64_URL_SAFE_NO_PAD.decode(json!(key.public())[name].as_str().unwrap()).unwrap()
    };
    let n = BASE64_STANDARD.encode([&[0][..], &number(&RSA, "n")].concat());
    assert_eq!(read(jwk_with(&RSA, json!({"n": n})).to_string()).keys, [RSA.public()]);

    // Half of all P-521 coordinates begin with a zero byte.
    let mut keys = std::iter::repeat_with(|| TestKey::new(Algorithm::Es512));
    let key = keys.find(|key| number(key, "x")[0] == 0).unwrap();
    let x = BASE64_URL_SAFE_NO_PAD.encode(&number(&key, "x")[1..]);
    assert_eq!(read(jwk_with(&key, json!({"x": x})).to_string()).keys, [key.public()]);
}

#[test]
fn keys_that_do_not_sign_are_left_out_with_a_note() {
    let file = read(jwks([
        jwk_with(&RSA, json!({"use": "enc"})),
        jwk_with(&RSA, json!({"key_ops": ["wrapKey"]})),
        jwk_with(&RSA, json!({"alg": "PS256"})),
        json!({"kty": "OKP", "crv": "Ed25519", "x": "AA"}),
        json!(EC.public()),
    ]));
    assert_eq!(file.keys, [EC.public()]);
    assert_eq!(file.notes.len(), 4);
    assert_eq!(file.notes[0], "key 1 is not for signatures, and is left out");
}

#[test]
fn a_refusal_names_its_cause() {
    let (set, pem) = (public_jwks(), public_pem());
    let clash = [&RSA, &EC].map(|key| jwk_with(key, json!({"kid": "same"})));
    let ed25519 = [&b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00"[..], &[7; 32]].concat();
    for (text, cause) in [
        (" \n".to_owned(), "is empty"),
        (jwks([]), "key set is empty"),
        (jwks(clash), "key 2 has the `kid` of an earlier, different key"),
        (jwks([json!(EC.public()), jwk_with(&RSA, json!({"n": "AQAB"}))]), "key 2: the RSA key"),
        (jwk_with(&EC, json!({"kid": "a\u{7}"})).to_string(), "not printable"),
        (jwks([json!(EC.public()), jwk_with(&RSA, json!({"use": "sgi"}))]), "key 2: `use` is not"),
        (jwks([json!(RSA.public()), jwk_with(&EC, json!({"alg": "ES384"}))]), "`alg` is not ES256"),
        (json!({"kty": "oct", "k": "c2VjcmV0"}).to_string(), "is a symmetric key"),
        (set[..set.len() - 2].to_owned(), "cut short"),
        (set[60..].to_owned(), "lost its beginning"),
        (set.replace("]}", ",]}"), "invalid at line 1"),
        (set.replace("\"kty\"", "“kty”"), "word processor"),
        (format!("\x1b[1;39m{set}"), "colour codes"),
        (format!("{pem}{set}"), "mixes JSON and PEM"),
        (pem[..pem.len() - 30].to_owned(), "the block at line 10: its END line"),
        (pem[1..].to_owned(), "BEGIN line is missing"),
        (pem.replacen("\nMII", "\nM", 1), "the block at line 1"),
        (armour("PUBLIC KEY", &ed25519), "neither RSA nor EC"),
        (armour("ENCRYPTED PRIVATE KEY", b"x"), "encrypted"),
        (armour("OPENSSH PRIVATE KEY", b"x"), "OpenSSH"),
        ("ssh-rsa AAAAB3NzaC1yc2E".to_owned(), "OpenSSH"),
        (json!({"issuer": "x", "jwks_uri": "y"}).to_string(), "discovery document"),
        (json!({"kind": "Status", "code": 403}).to_string(), "error from the API server"),
        ("<Error>AccessDenied</Error>".to_owned(), "HTML or XML"),
        ("eyJhbGciOiJub25lIn0.e30.".to_owned(), "a token"),
        ("apiVersion: v1\nkind: Config\n".to_owned(), "kubeconfig"),
        (" ".repeat(MAX_FILE_BYTES + 1), "larger than 64 KiB"),
    ] {
        let problem = KeyFile::read(text.as_bytes()).expect_err(cause);
        assert!(problem.message.contains(cause), "{cause}: {problem}");
    }
}

#[test]
fn private_material_is_found_in_any_state() {
    let secret = BASE64_URL_SAFE_NO_PAD.encode([9; 32]);
    let jwk = jwk_with(&EC, json!({"d": secret})).to_string();
    let pbes2 = b"\x30\x82\x05\x2d\x30\x57\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x05\x0d\x30\x4a";
    let mut files = vec![
        format!("{}{}", public_pem(), private_pem()).into_bytes(),
        private_pem().replace("-----", "—").into(),
        private_pem()[200..].into(),
        private_pem().encode_utf16().flat_map(u16::to_le_bytes).collect(),
        armour("ENCRYPTED PRIVATE KEY", b"x").into(),
        pbes2.into(),
        b"openssh-key-v1\0\0\0\0\x04none".into(),
        json!({"keys": [{"kty": "oct", "k": "c2VjcmV0"}]}).to_string().into(),
        jwk[..jwk.len() - 1].into(),
        json!(jwk).to_string().into(),
        format!("{{\"crv\":\"P-256\",\"d\":\"{secret}").into(),
        format!("kty: EC\nd: {secret}\n").into(),
    ];
    for (_, der, _) in private_structures() {
        files.extend([der[..40].to_vec(), armour("PUBLIC KEY", &der).into(), der]);
    }
    for (index, file) in files.iter().enumerate() {
        let secret = format!("kind: Secret\ndata:\n  key: {}\n", BASE64_STANDARD.encode(file));
        for bytes in [file, secret.as_bytes(), armour("DATA", file).as_bytes()] {
            assert!(holds_private_material(bytes), "file {index}");
        }
    }
}

#[test]
fn private_material_is_found_in_any_encoding_and_from_any_byte() {
    let secret = BASE64_URL_SAFE_NO_PAD.encode([9; 32]);
    let (label, der, _) = &private_structures()[2];
    let pem = armour(label, der);
    for text in [
        pem.replace('\n', "\r\n"),
        jwk_with(&EC, json!({"d": secret})).to_string(),
        format!("“d”:\u{a0}“{secret}”"),
        format!("key: {}", BASE64_STANDARD.encode(&pem)),
        format!("key:\r{}", wrap(&BASE64_STANDARD.encode(der)).replace('\n', "\r")),
    ] {
        for bytes in encodings(&format!("\u{feff}# é, 鍵.\n{text}")) {
            for start in 0..8 {
                assert!(holds_private_material(&bytes[start..]), "from {start}: {text}");
            }
            assert!(holds_private_material(BASE64_STANDARD.encode(bytes).as_bytes()), "{text}");
        }
    }
    // So short a secret is known only in JSON that parses.
    let short = json!({"kty": "oct", "k": "c2VjcmV0"});
    for bytes in [encodings(&format!("{short}")), encodings(&format!("\u{feff}{short}"))].concat() {
        assert!(holds_private_material(&bytes), "{bytes:?}");
    }
    assert!(holds_private_material(format!("a\0{}", BASE64_STANDARD.encode(der)).as_bytes()));
}

#[test]
fn an_encoding_that_is_not_read_is_named() {
    for text in [public_jwks(), public_pem()] {
        let (bare, marked) = (encodings(&text), encodings(&format!("\u{feff}{text}")));
        // As `>>` in Windows PowerShell leaves a file that was UTF-8.
        let appended = bare[..2].concat();
        for bytes in bare[1..].iter().chain(&marked[3..]).chain([&appended]) {
            let problem = KeyFile::read(bytes).unwrap_err();
            assert!(problem.message.contains("no byte order mark, UTF-32"), "{problem}");
            assert!(!holds_private_material(bytes));
        }
        for bytes in &marked[..3] {
            assert_eq!(KeyFile::read(bytes).unwrap().keys, [RSA.public(), EC.public()]);
        }
    }
}

#[test]
fn ordinary_files_hold_no_private_material() {
    let manifest = "# Never upload a PRIVATE KEY.\nversion: 1\nname: d\nidentities:\n  \
        k:\n    serviceAccount: kube-system/cluster-autoscaler-controller\n    aws:\n      \
        policies: [arn:aws:iam::aws:policy/AmazonEC2ContainerRegistryReadOnly]\n";
    let chain = BASE64_STANDARD.encode(certificate(&RSA));
    let verbose = jwk_with(&RSA, json!({"d": null, "p": "", "x5c": [chain]})).to_string();
    for text in [manifest, &verbose, ""] {
        assert!(!holds_private_material(text.as_bytes()), "{text}");
    }
}

#[test]
fn a_served_key_set_keeps_only_what_can_verify() {
    let served = jwks([json!({"kty": "OKP"}), json!({"kty": "RSA"}), json!(7), json!(EC.public())]);
    assert_eq!(KeySet::from_served(served.as_bytes()).unwrap().keys, [EC.public()]);
    assert_eq!(KeySet::from_served(jwks([]).as_bytes()).unwrap().keys, []);
    assert_eq!(KeySet::from_served(b"<html>").unwrap_err().reason, Reason::InvalidKeys);
    let crowd = json!({"keys": vec![0; 201]}).to_string();
    assert_eq!(KeySet::from_served(crowd.as_bytes()).unwrap_err().reason, Reason::LimitExceeded);
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_mangled_public_file_is_refused_or_gives_keys_fit_to_publish(
        bytes in mangled(public_files().into_iter().map(|(_, bytes)| bytes).collect()),
    ) {
        drop(KeySet::from_served(&bytes));
        if let Ok(file) = KeyFile::read(&bytes) {
            let published = json!({"keys": file.keys}).to_string();
            prop_assert_eq!(read(published).keys, file.keys);
        }
    }

    #[test]
    fn a_mangled_private_file_is_never_quoted(bytes in mangled(vec![private_pem().into()])) {
        prop_assert!(holds_private_material(&bytes));
        if let Err(problem) = KeyFile::read(&bytes) {
            let shown = format!("{} {}", problem.message, problem.hint);
            prop_assert!(shown.split(' ').all(|word| word.len() < 20), "{shown}");
        }
    }
}

fn public_files() -> Vec<(&'static str, Vec<u8>)> {
    let (set, pem) = (public_jwks(), public_pem());
    let [rsa, ec] = [&RSA, &EC].map(|key| json!(key.public()));
    let legacy_twin = jwk_with(&RSA, json!({"kid": ""}));
    let utf16 = format!("\u{feff}{}", pem.replace('\n', "\r\n"));
    let texts = [
        ("a key set", set.clone()),
        ("a list", json!([rsa, ec]).to_string()),
        ("typed by hand", set.replace("\"sig\"", "\" Sig\"").replace("\"RSA\"", "\"rsa\"")),
        ("joined files", format!("{rsa}\n\u{feff}{ec}\n")),
        ("duplicates", jwks([rsa.clone(), legacy_twin, ec, rsa])),
        ("between prompts", format!("[me@node ~]$ kubectl get --raw /x\n{set}[me@node ~]$ ")),
        (
            "a prompt before each",
            format!(
                "[me ~]$ cat a\n{}\n[me ~]$ cat b\n[ {}]",
                json!(RSA.public()),
                json!(EC.public())
            ),
        ),
        ("wrapped by a terminal", wrap(&set)),
        ("a JSON string", json!(set).to_string()),
        ("PEM", pem.clone()),
        ("PEM with titles", pem.replace("-----BEGIN", "# node 1\n-----BEGIN")),
        ("PEM, indented", pem.replace('\n', " \n\u{a0}\t ")),
        ("PEM on one line", pem.replace('\n', " ")),
        ("PEM with escapes", format!("KEY=\"{}\"", pem.replace('\n', "\\n"))),
        ("PEM in base64", wrap(&BASE64_STANDARD.encode(&pem))),
    ];
    let texts = texts.into_iter().map(|(form, text)| (form, text.into_bytes()));
    texts.chain([("UTF-16", utf16.encode_utf16().flat_map(u16::to_le_bytes).collect())]).collect()
}

fn private_structures() -> [(&'static str, Vec<u8>, &'static LazyLock<TestKey>); 4] {
    let (TestKey::Rsa(rsa), TestKey::Ec(ec)) = (&*RSA, &*EC) else { unreachable!() };
    let pkcs8 = rsa.as_der().unwrap().as_ref().to_vec();
    let pkcs1 = pkcs8::PrivateKeyInfoRef::from_der(&pkcs8).unwrap().private_key.as_bytes().to_vec();
    let sec1: EcPrivateKeyRfc5915Der<'_> = ec.private_key().as_der().unwrap();
    [
        ("RSA PRIVATE KEY", pkcs1, &RSA),
        ("PRIVATE KEY", pkcs8, &RSA),
        ("EC PRIVATE KEY", sec1.as_ref().to_vec(), &EC),
        ("PRIVATE KEY", ec.to_pkcs8v1().unwrap().as_ref().to_vec(), &EC),
    ]
}

/// A version 1 certificate with empty names. Nothing checks its signature.
fn certificate(key: &TestKey) -> Vec<u8> {
    let sequence =
        |fields: &[&[u8]]| AnyRef::new(Tag::Sequence, &fields.concat()).unwrap().to_der().unwrap();
    let algorithm = sequence(&[b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x0b\x05\x00"]);
    let (serial, name, time) = (b"\x02\x01\x01", sequence(&[]), b"\x17\x0d260101000000Z");
    let validity = sequence(&[time, time]);
    let body = sequence(&[serial, &algorithm, &name, &validity, &name, &key.spki_der()]);
    sequence(&[&body, &algorithm, b"\x03\x02\x00\x01"])
}

fn public_jwks() -> String {
    jwks([json!(RSA.public()), json!(EC.public())])
}

fn public_pem() -> String {
    [&RSA, &EC].map(|key| armour("PUBLIC KEY", &key.spki_der())).concat()
}

fn private_pem() -> String {
    private_structures().map(|(label, der, _)| armour(label, &der)).concat()
}

fn jwks<const N: usize>(keys: [Value; N]) -> String {
    json!({"keys": keys[..]}).to_string()
}

fn jwk_with(key: &TestKey, changes: Value) -> Value {
    let mut jwk = json!(key.public());
    jwk.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    jwk
}

fn armour(label: &str, der: &[u8]) -> String {
    format!(
        "-----BEGIN {label}-----\n{}\n-----END {label}-----\n",
        wrap(&BASE64_STANDARD.encode(der))
    )
}

fn wrap(text: &str) -> String {
    let lines = text.as_bytes().chunks(64).map(|line| str::from_utf8(line).unwrap());
    lines.collect::<Vec<_>>().join("\n")
}

fn read(text: String) -> KeyFile {
    KeyFile::read(text.as_bytes()).unwrap()
}
