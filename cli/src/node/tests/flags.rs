//! The forms of YAML that no scenario gives to a real program.

use super::world::settings;
use crate::node::flags::{Flags, advertised_server};
use crate::node::settings::Settings;

#[test]
fn kubeadms_older_configuration_takes_a_map_and_comes_back_as_it_was() {
    let (on, off) = (Flags::new(&settings("one"), true), Flags::new(&settings("one"), false));
    let before = "apiServer:\n  extraArgs:\n    profiling: \"false\"\n    v: \"2\"\napiVersion: kubeadm.k8s.io/v1beta3\n";
    let after = on.in_kubeadm_config(before).unwrap();
    assert!(after.contains("service-account-key-file: /etc/kubernetes/pki/keywell/accepted.pub"));
    assert_eq!([before, &after].map(|it| on.are_in_kubeadm_config(it).unwrap()), [false, true]);
    assert_eq!(off.in_kubeadm_config(&after).unwrap(), before);
}

#[test]
fn a_cap_that_was_there_before_stays() {
    let own = Settings { owns_cap: false, ..settings("one") };
    let pod = "spec:\n  containers:\n  - command: [kube-apiserver, --service-account-max-token-expiration=24h]\n";
    let with = Flags::new(&own, true).in_static_pod(pod, "1").unwrap();
    let without = Flags::new(&own, false).in_static_pod(&with, "2").unwrap();
    assert!(without.contains("max-token-expiration=86400s") && without.contains("pki/sa.key"));
    assert!(!without.contains("pki/keywell"));
}

#[test]
fn yaml_of_another_shape_is_refused_and_not_quoted() {
    let flags = Flags::new(&settings("one"), true);
    for yaml in ["spec: hunter2", "- hunter2", "a: [hunter2", "a: 1\n---\nb: hunter2"] {
        for problem in [flags.in_static_pod(yaml, "1"), flags.in_k0s_config(Some(yaml))] {
            assert!(!problem.unwrap_err().message.contains("hunter2"), "{yaml}");
        }
    }
}

#[test]
fn an_ipv6_address_gets_its_brackets() {
    let pod =
        "spec: {containers: [{command: ['--advertise-address=fd00::1', --secure-port=6443]}]}";
    assert_eq!(advertised_server(pod).unwrap(), "https://[fd00::1]:6443");
}

/// Kubernetes and k0s read YAML 1.1.
#[test]
fn the_rest_of_a_file_keeps_its_meaning() {
    let flags = Flags::new(&settings("one"), true);
    for (before, after) in [
        ("0644", "420"),
        ("'0644'", "\"0644\""),
        ("yes", "true"),
        ("'on'", "\"on\""),
        ("'1e3'", "\"1e3\""),
        ("'1_000'", "\"1_000\""),
        ("'1.30'", "\"1.30\""),
        ("''", "\"\""),
        ("${PORT}", "${PORT}"),
        ("10.0.0.0/8", "10.0.0.0/8"),
        ("|\n  one\n  two", "\"one\\ntwo\\n\""),
        ("{<<: &b {c: 1}}", "\n  c: 1"),
    ] {
        let edited = flags.in_k0s_config(Some(&format!("a: {before}\n"))).unwrap();
        let value = edited.strip_prefix("a:").unwrap().split("\nspec:").next().unwrap();
        assert_eq!(value.trim(), after.trim(), "{before}");
    }
}
