//! Puts the API server's three flags into each distribution's YAML, and takes them out. Pure.

use keywell_model::{Problem, Reason, Result};
use serde_json::{Value, json};

use super::distribution::KeyFiles;
use super::settings::Settings;

const SIGNING: &str = "service-account-signing-key-file";
const ACCEPTED: &str = "service-account-key-file";
const CAP: &str = "service-account-max-token-expiration";
const ANNOTATION: &str = "keywell/restart";

/// One of keywell's flags, and what the distribution has in its place.
struct Flag {
    name: &'static str,
    value: String,
    default: Option<String>,
    /// The cap stays if the server had one before.
    is_removable: bool,
}

pub(super) struct Flags {
    all: [Flag; 3],
    are_on: bool,
}

impl Flags {
    pub(super) fn new(settings: &Settings, are_on: bool) -> Self {
        let KeyFiles { signing, accepted } = settings.distribution.key_files();
        let original = settings.distribution.original_files();
        let text = |path: std::path::PathBuf| path.display().to_string();
        let file = |name, own, default| Flag {
            name,
            value: text(own),
            default: Some(text(default)),
            is_removable: true,
        };
        let value = format!("{}s", settings.token_life.as_secs());
        let cap = Flag { name: CAP, value, default: None, is_removable: settings.owns_cap };
        let all = [
            file(SIGNING, signing, original.signing),
            file(ACCEPTED, accepted, original.accepted),
            cap,
        ];
        Self { all, are_on }
    }

    /// A pod's UID is a hash of its manifest, so a new `mark` has the kubelet replace it.
    pub(super) fn in_static_pod(&self, yaml: &str, mark: &str) -> Result<String> {
        let mut pod = parse(yaml)?;
        let command = pod.pointer_mut("/spec/containers/0/command").and_then(Value::as_array_mut);
        let command = command.ok_or_else(|| unreadable("it has no container with a command"))?;
        for flag in self.changing() {
            let prefix = format!("--{}=", flag.name);
            let has_flag = |word: &Value| word.as_str().is_some_and(|it| it.starts_with(&prefix));
            let place = command.iter().position(has_flag).unwrap_or(command.len());
            command.retain(|word| !has_flag(word));
            let value = if self.are_on { Some(&flag.value) } else { flag.default.as_ref() };
            command.splice(place..place, value.map(|value| json!(format!("{prefix}{value}"))));
        }
        *member(&mut pod, &["metadata", "annotations", ANNOTATION])? = json!(mark);
        render(&pod)
    }

    /// For k3s and RKE2. `None` means no file.
    pub(super) fn drop_in(&self) -> Result<Option<String>> {
        let flags = self.all.each_ref().map(|flag| format!("{}={}", flag.name, flag.value));
        self.are_on.then(|| render(&json!({"kube-apiserver-arg+": flags}))).transpose()
    }

    /// k0s needs no file for its defaults.
    pub(super) fn in_k0s_config(&self, yaml: Option<&str>) -> Result<String> {
        let empty = json!({"apiVersion": "k0s.k0sproject.io/v1beta1", "kind": "ClusterConfig", "metadata": {"name": "k0s"}});
        let mut config = yaml.map_or(Ok(empty), parse)?;
        self.in_extra_args(member(&mut config, &["spec", "api", "extraArgs"])?)?;
        render(&config)
    }

    pub(super) fn in_kubeadm_config(&self, yaml: &str) -> Result<String> {
        let mut config = parse(yaml)?;
        let takes_a_map = config["apiVersion"] == "kubeadm.k8s.io/v1beta3";
        let arguments = member(&mut config, &["apiServer", "extraArgs"])?;
        if arguments.is_null() && !takes_a_map {
            *arguments = json!([]);
        }
        self.in_extra_args(arguments)?;
        render(&config)
    }

    /// Nodes may differ in their caps, so any will do.
    pub(super) fn are_in_kubeadm_config(&self, yaml: &str) -> Result<bool> {
        let arguments = &parse(yaml)?["apiServer"]["extraArgs"];
        let value = |name: &str| match arguments.as_array() {
            Some(list) => list.iter().find(|it| it["name"] == name).map(|it| &it["value"]),
            None => arguments.get(name),
        };
        let is_set =
            |flag: &Flag| value(flag.name).is_some_and(|it| flag.name == CAP || *it == *flag.value);
        Ok(self.all.iter().all(is_set))
    }

    fn in_extra_args(&self, arguments: &mut Value) -> Result<()> {
        for Flag { name, value, .. } in self.changing() {
            match arguments {
                Value::Array(list) => {
                    list.retain(|it| it["name"] != *name);
                    list.extend(self.are_on.then(|| json!({"name": name, "value": value})));
                }
                _ if self.are_on => *member(arguments, &[name])? = json!(value),
                _ => drop(arguments.as_object_mut().map(|map| map.remove(*name))),
            }
        }
        Ok(())
    }

    fn changing(&self) -> impl Iterator<Item = &Flag> {
        self.all.iter().filter(|flag| self.are_on || flag.is_removable)
    }
}

/// The address under which kubeadm's API server is its peers' to reach.
pub(super) fn advertised_server(manifest: &str) -> Option<String> {
    let pod = parse(manifest).ok()?;
    let words = pod.pointer("/spec/containers/0/command")?.as_array()?;
    let flag = |prefix| words.iter().find_map(|word| word.as_str()?.strip_prefix(prefix));
    let (address, port) = (flag("--advertise-address=")?, flag("--secure-port=")?);
    Some(format!(
        "https://{}",
        std::net::SocketAddr::new(address.parse().ok()?, port.parse().ok()?)
    ))
}

/// Makes the maps on the way to it.
fn member<'a>(mut value: &'a mut Value, path: &[&str]) -> Result<&'a mut Value> {
    for name in path {
        if !value.is_null() && !value.is_object() {
            return Err(unreadable(format!("what should hold `{name}` is not a map")));
        }
        value = &mut value[name];
    }
    Ok(value)
}

fn parse(yaml: &str) -> Result<Value> {
    // To Kubernetes, a mode of 0644 is octal.
    let options = serde_saphyr::options! { legacy_octal_numbers: true };
    // The library's own text quotes the file, which may hold a password.
    serde_saphyr::from_str_with_options(yaml, options).map_err(|error| {
        let line = error.location().map(|at| format!(" at line {}", at.line()));
        unreadable(format!("it is not one YAML document{}", line.unwrap_or_default()))
    })
}

fn render(value: &Value) -> Result<String> {
    // People and `keywell snippet` read these files too, so no long value is folded.
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    serde_saphyr::to_string_with_options(value, options)
        .map_err(|_| unreadable("it cannot be written as YAML again"))
}

fn unreadable(message: impl AsRef<str>) -> Problem {
    Problem::new(
        Reason::InvalidInput,
        message,
        "correct it; keywell has to put the API server's flags there",
    )
}
