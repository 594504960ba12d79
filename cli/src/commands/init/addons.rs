//! Roles for common add-ons, each held to the zones, paths or buckets that the user names.
//!
//! They are written into the manifest in full, so that no later release changes a role.

use std::collections::BTreeSet;

use keywell::snippet::yaml;
use keywell_model::Name;
use keywell_model::stack::PARAMETER_CONTEXT;

use super::Workload;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Add-ons")]
pub(super) struct Addons {
    /// Let external-dns manage this Route 53 zone; may be repeated
    #[arg(long, value_name = "ZONE_ID", value_parser = parse_zone)]
    external_dns: Vec<String>,
    /// Let cert-manager write TXT records in this Route 53 zone; may be repeated
    #[arg(long, value_name = "ZONE_ID", value_parser = parse_zone)]
    cert_manager: Vec<String>,
    /// Let External Secrets read under /PATH in Parameter Store, or under PATH in Secrets Manager; may be repeated
    #[arg(long, value_name = "PATH", value_parser = parse_path)]
    external_secrets: Vec<String>,
    /// Let Velero keep backups in this S3 bucket; may be repeated
    #[arg(long, value_name = "BUCKET[/PREFIX]", value_parser = parse_location)]
    velero: Vec<String>,
}

/// One statement.
struct Allow {
    actions: &'static [&'static str],
    resources: BTreeSet<String>,
    /// The operator, the key and the values.
    condition: Option<(&'static str, &'static str, BTreeSet<String>)>,
}

impl Addons {
    /// Each with its `aws` block.
    pub(super) fn identities(&self, partition: &str) -> Vec<(Workload, String)> {
        let arn = format!("arn:{partition}");
        let all = [
            (
                "external-dns",
                "external-dns/external-dns",
                &self.external_dns,
                external_dns as fn(&str, &[String]) -> _,
            ),
            ("cert-manager", "cert-manager/cert-manager", &self.cert_manager, cert_manager),
            (
                "external-secrets",
                "external-secrets/external-secrets",
                &self.external_secrets,
                external_secrets,
            ),
            // `velero install` and the Helm chart name it differently.
            ("velero", "[velero/velero, velero/velero-server]", &self.velero, velero),
        ];
        let asked_for = all.into_iter().filter(|(_, _, scopes, _)| !scopes.is_empty());
        let identities = asked_for.map(|(name, account, scopes, policy)| {
            let workload = Workload {
                identity: Name::literal(name),
                selector: format!("serviceAccount: {account}"),
            };
            (workload, block(&policy(&arn, scopes)))
        });
        identities.collect()
    }
}

fn external_dns(arn: &str, zones: &[String]) -> Vec<Allow> {
    const ACTIONS: &[&str] = &[
        "route53:ChangeResourceRecordSets",
        "route53:ListResourceRecordSets",
        "route53:ListTagsForResource",
        "route53:ListTagsForResources",
    ];
    vec![
        Allow::new(ACTIONS, zone_arns(arn, zones)),
        Allow::new(&["route53:ListHostedZones"], anything()),
    ]
}

fn cert_manager(arn: &str, zones: &[String]) -> Vec<Allow> {
    const TYPES: &str = "route53:ChangeResourceRecordSetsRecordTypes";
    let change = Allow::new(&["route53:ChangeResourceRecordSets"], zone_arns(arn, zones));
    vec![
        change.when("ForAllValues:StringEquals", TYPES, ["TXT".to_owned()]),
        Allow::new(&["route53:ListResourceRecordSets"], zone_arns(arn, zones)),
        Allow::new(&["route53:GetChange"], [format!("{arn}:route53:::change/*")]),
        Allow::new(&["route53:ListHostedZonesByName"], anything()),
    ]
}

/// A customer's key is known by what it is asked to decrypt.
fn external_secrets(arn: &str, paths: &[String]) -> Vec<Allow> {
    const PARAMETERS: &[&str] =
        &["ssm:GetParameter", "ssm:GetParametersByPath", "ssm:ListTagsForResource"];
    const SECRETS: &[&str] = &["secretsmanager:DescribeSecret", "secretsmanager:GetSecretValue"];
    let (parameters, secrets): (Vec<_>, Vec<_>) = paths.iter().partition(|it| it.starts_with('/'));
    let parameters = parameters
        .iter()
        .flat_map(|path| ["", "/*"].map(|end| format!("{arn}:ssm:*:*:parameter{path}{end}")));
    // Secrets Manager ends an ARN with six characters of its own.
    let secrets = secrets.iter().flat_map(|path| {
        ["-??????", "/*"].map(|end| format!("{arn}:secretsmanager:*:*:secret:{path}{end}"))
    });
    let secrets = Vec::from_iter(secrets);
    // For `find`. Neither takes a resource, and the batch gives only what the role may read singly.
    const FIND: &[&str] = &["secretsmanager:BatchGetSecretValue", "secretsmanager:ListSecrets"];
    let find = (!secrets.is_empty()).then(|| Allow::new(FIND, anything()));
    let stores = [
        (PARAMETERS, PARAMETER_CONTEXT, Vec::from_iter(parameters)),
        (SECRETS, "kms:EncryptionContext:SecretARN", secrets),
    ];
    let used = stores.into_iter().filter(|(_, _, arns)| !arns.is_empty());
    let statements = used.flat_map(|(actions, context, arns)| {
        [
            Allow::new(actions, arns.clone()),
            Allow::new(&["kms:Decrypt"], anything()).when("StringLike", context, arns),
        ]
    });
    statements.chain(find).collect()
}

/// The list is not held to the prefix, since S3 would then answer 403 for an object that is missing.
fn velero(arn: &str, locations: &[String]) -> Vec<Allow> {
    const OBJECTS: &[&str] = &[
        "s3:AbortMultipartUpload",
        "s3:DeleteObject",
        "s3:GetObject",
        "s3:ListMultipartUploadParts",
        "s3:PutObject",
        "s3:PutObjectTagging",
    ];
    let buckets = locations.iter().filter_map(|it| it.split('/').next());
    vec![
        Allow::new(OBJECTS, locations.iter().map(|location| format!("{arn}:s3:::{location}/*"))),
        Allow::new(
            &["s3:GetBucketLocation", "s3:ListBucket"],
            buckets.map(|bucket| format!("{arn}:s3:::{bucket}")),
        ),
    ]
}

fn zone_arns(arn: &str, zones: &[String]) -> Vec<String> {
    zones.iter().map(|zone| format!("{arn}:route53:::hostedzone/{zone}")).collect()
}

fn anything() -> [String; 1] {
    ["*".to_owned()]
}

impl Allow {
    fn new(actions: &'static [&'static str], resources: impl IntoIterator<Item = String>) -> Self {
        Self { actions, resources: resources.into_iter().collect(), condition: None }
    }

    fn when(
        self,
        operator: &'static str,
        key: &'static str,
        values: impl IntoIterator<Item = String>,
    ) -> Self {
        Self { condition: Some((operator, key, values.into_iter().collect())), ..self }
    }
}

fn block(statements: &[Allow]) -> String {
    let mut lines = Vec::from(["aws:", "  inlinePolicy:", "    Statement:"].map(str::to_owned));
    for Allow { actions, resources, condition } in statements {
        lines.push("      - Effect: Allow".to_owned());
        lines.extend(list(8, "Action", actions.iter()));
        lines.extend(list(8, "Resource", resources));
        if let Some((operator, key, values)) = condition {
            lines.extend(["        Condition:".to_owned(), format!("          {operator}:")]);
            lines.extend(list(12, key, values));
        }
    }
    lines.iter().map(|line| format!("    {line}\n")).collect()
}

fn list(indent: usize, name: &str, items: impl IntoIterator<Item: AsRef<str>>) -> Vec<String> {
    let items = items.into_iter().map(|item| format!("  - {}", yaml(item.as_ref())));
    [format!("{name}:")].into_iter().chain(items).map(|line| " ".repeat(indent) + &line).collect()
}

fn parse_zone(text: &str) -> Result<String, &'static str> {
    let id = text.trim().rsplit("hostedzone/").next().unwrap_or_default();
    let is_id =
        id.starts_with('Z') && id.len() > 1 && is_made_of(id, "") && id == id.to_uppercase();
    is_id
        .then(|| id.to_owned())
        .ok_or("give the zone's ID, such as Z0123456789ABC; `aws route53 list-hosted-zones` has it")
}

fn parse_path(text: &str) -> Result<String, &'static str> {
    // The ARN of a single secret ends in characters that are no part of its name.
    let secrets = text.split_once(":secret:").filter(|(_, path)| folder(path) != path.trim());
    let path = folder(text.split_once(":parameter").or(secrets).map_or(text, |(_, path)| path));
    let is_path =
        path.strip_prefix('/').unwrap_or(path).split('/').all(|part| is_made_of(part, "_.-+=@"));
    is_path.then(|| path.to_owned()).ok_or(
        "write /prod/app for Parameter Store, or prod/app for Secrets Manager, in letters, digits and `_.-+=@`; all under it is covered",
    )
}

fn parse_location(text: &str) -> Result<String, &'static str> {
    let location = folder(text.rsplit(":s3:::").next().unwrap_or(text)).trim_start_matches("s3://");
    let mut parts = location.split('/');
    let is_bucket = |name: &str| {
        (3..=63).contains(&name.len()) && is_made_of(name, ".-") && name == name.to_lowercase()
    };
    let is_location =
        parts.next().is_some_and(is_bucket) && parts.all(|part| is_made_of(part, "_.-+=@"));
    is_location
        .then(|| location.to_owned())
        .ok_or("write BUCKET or BUCKET/PREFIX, with no wildcard; all under it is covered")
}

/// Without what people add to mean all that is in it.
fn folder(text: &str) -> &str {
    text.trim().trim_end_matches("/*").trim_end_matches('/')
}

/// Nothing that it allows is a wildcard or a variable in a policy.
fn is_made_of(text: &str, punctuation: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}
