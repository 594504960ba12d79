#!/usr/bin/env bash
# Removes a keywell stack that has no issuers, and all that outlives it. See docs/uninstall.md.
# Each step looks at what is there, so a run that was cut short can be repeated.
# Backticks are JMESPath's.
# shellcheck disable=SC2016

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"

usage() {
  cat <<'EOF'
Usage: uninstall.sh [OPTIONS]

Removes a keywell stack that has no issuers, and all that outlives it.

  --stack STACK           The stack [default: $KEYWELL_STACK, or keywell]
  --name NAME             Its parameter Name, if it was deleted over 90 days ago [default: STACK]
  --region REGION
  --profile PROFILE
  --delete-public-bucket  Also a public bucket whose name anyone could then take
  -y, --yes               Do not ask
EOF
}

frees_name=false
own_argument() {
  [ "$1" = --delete-public-bucket ] && frees_name=true
}

# Sets `public` to the public buckets that keywell made, and `doomed` to those of them that go.
find_public_buckets() {
  local bucket
  public="" doomed=""
  for bucket in "$plain_public-an" "$plain_public"; do
    if ! has_bucket "$bucket" || [ "$bucket" = "$(parameter ExistingBucket)" ]; then continue; fi
    public="$public $bucket"
    if [ "$bucket" != "$plain_public" ] || $frees_name; then doomed="$doomed $bucket"; fi
  done
}

# Any trace counts, for state may be lost. A record that is not plainly a tombstone is an issuer.
refuse_if_issuers() {
  local issuer issuers bucket key
  list_records
  issuers=$(parameters_under issuers | cut -d / -f 4)
  for issuer in $(recorded_issuers); do
    fetch_keyring "$issuer"
    if ! grep -q '^  "lifecycle": "destroyed"' "$record" || grep -q "^input/$issuer/" <<<"$records"; then
      issuers+=$'\n'$issuer
    fi
  done
  issuers=$(sort -u <<<"$issuers" | xargs)
  if [ -n "$issuers" ]; then
    local first=""
    [[ $kind:$status =~ ^keywell:(CREATE_COMPLETE|UPDATE_) ]] || first="run scripts/reinstall.sh, then "
    die "$name still has issuers, or records that cannot be read: $issuers" \
      "${first}run \`keywell destroy ISSUER --stack $stack\` for each"
  fi
  for bucket in $public; do
    key=$(ask s3api list-objects-v2 --bucket "$bucket" --max-keys 1 --no-paginate --query 'Contents[].Key || `[]`')
    [ -z "$key" ] || die "$bucket still holds $key" \
      "if it is an issuer's, apply its manifest and run \`keywell destroy\`; otherwise move or delete it"
  done
}

parameters_under() {
  ask ssm get-parameters-by-path --path "/$name/$1" --recursive --query 'Parameters[].[Name]'
}

refuse_if_used() {
  local users
  users=$(ask_unless "(NoSuchEntity)" iam list-entities-for-policy --policy-arn "$1" \
    --query '[PolicyRoles[].RoleName, PolicyUsers[].UserName, PolicyGroups[].GroupName][]')
  [ -z "$users" ] || die "${1##*/} is in use by: $(xargs <<<"$users")" "$2"
}

warn_of_late_creates() {
  local issuer
  for issuer in $(recorded_issuers); do
    fetch_record "state/registered/$issuer.json"
    ! grep -q '"doubt":' "$record" ||
      warn "a create for $issuer has lately failed and may still land; sweeps look for it for an hour"
  done
}

# Sets `distributions` and `controls` to the IDs of what Cdn=true made, now or earlier.
find_cdn() {
  controls=""
  # Some partitions have no CloudFront, and some organizations forbid it.
  if ! distributions=$(ask cloudfront list-distributions \
    --query "DistributionList.Items[?Comment=='keywell $name'].[Id] || \`[]\`"); then
    [ "$(parameter Cdn)" != true ] || die "cannot list CloudFront's distributions"
    warn "cannot list CloudFront's distributions: one from an earlier Cdn=true would stay"
    return
  fi
  controls=$(ask cloudfront list-origin-access-controls \
    --query "OriginAccessControlList.Items[?Description=='keywell $name'].[Id] || \`[]\`")
}

list() {
  local what=$1 each
  shift
  for each in "$@"; do printf '  %-24s%s\n' "$what" "$each"; done
}

delete_stack() {
  aws cloudformation delete-stack --stack-name "$stack"
  while read_status && [ "$status" = DELETE_IN_PROGRESS ]; do sleep 3; done
  [ -z "$status" ] || die "the stack $stack is $status" "see its events in CloudFormation, then run this again"
}

read_status() {
  status=$(ask_unless "(ValidationError).*does not exist" cloudformation describe-stacks \
    --stack-name "$stack" --query 'Stacks[0].StackStatus') || exit
}

delete_distribution() {
  local etag
  etag=$(ask cloudfront get-distribution-config --id "$1" --query ETag)
  aws cloudfront get-distribution-config --id "$1" --output json \
    --query 'merge(DistributionConfig, {Enabled: `false`})' >"$scratch/distribution"
  etag=$(ask cloudfront update-distribution --id "$1" --if-match "$etag" \
    --distribution-config "file://$scratch/distribution" --query ETag)
  aws cloudfront wait distribution-deployed --id "$1"
  aws cloudfront delete-distribution --id "$1" --if-match "$etag"
}

delete_access_control() {
  local etag
  etag=$(ask cloudfront get-origin-access-control --id "$1" --query ETag)
  aws cloudfront delete-origin-access-control --id "$1" --if-match "$etag"
}

# The alias goes last, since nothing else leads to the key.
delete_secrets_key() {
  [ "$key_state" = PendingDeletion ] || aws kms schedule-key-deletion --key-id "$key" >/dev/null
  aws kms delete-alias --alias-name "alias/$name/secrets"
}

delete_boundary() {
  local versions version
  versions=$(ask iam list-policy-versions --policy-arn "$boundary" --query 'Versions[?!IsDefaultVersion].VersionId')
  for version in $versions; do aws iam delete-policy-version --policy-arn "$boundary" --version-id "$version"; done
  aws iam delete-policy --policy-arn "$boundary"
}

# Old versions go first. Otherwise an interruption could leave one current, and an issuer would be back.
delete_bucket() {
  local is_latest batch errors
  ask s3api list-object-versions --bucket "$1" \
    --query '[Versions, DeleteMarkers][].[IsLatest, to_string({Key: Key, VersionId: VersionId})]' >"$scratch/versions"
  for is_latest in False True; do
    awk -F '\t' -v wanted=$is_latest '$1 == wanted {print $2}' "$scratch/versions" | split -a 4 -l 1000 - "$scratch/batch."
    for batch in "$scratch"/batch.*; do
      if [ -s "$batch" ]; then
        printf '{"Quiet": true, "Objects": [%s]}' "$(paste -s -d , "$batch")" >"$scratch/delete"
        errors=$(ask s3api delete-objects --bucket "$1" --delete "file://$scratch/delete" \
          --query 'Errors[:1].[Key, Message] || `[]`')
        [ -z "$errors" ] || die "cannot empty $1: $errors"
      fi
      rm -f "$batch"
    done
  done
  aws s3api delete-bucket --bucket "$1"
}

# Runs $1 on each further argument.
remove() {
  local step=$1 each
  shift
  for each in "$@"; do
    echo "Deleting $each"
    "$step" "$each"
  done
}

parse "$@"
locate
find_public_buckets
refuse_if_issuers
if [ "$kind" = keywell ]; then
  for policy in plan apply; do refuse_if_used "$policies/$name-$policy" "detach it first"; done
fi
boundary=$(own_boundary)
[ -z "$boundary" ] || refuse_if_used "$boundary" "delete those roles, or give them another boundary"

find_cdn
parameters=$(for path in connections key-sources; do parameters_under $path || exit; done)
found=$(ask_unless "(NotFoundException)" kms describe-key --key-id "alias/$name/secrets" \
  --query 'KeyMetadata.[Arn, KeyState]')
read -r key key_state <<<"$found"
has_bucket "$control" && doomed="$doomed $control"

# No name in these lists has a space or a wildcard.
# shellcheck disable=SC2086
{
  plan=$(
    list stack ${status:+"$stack"}
    list distribution $distributions
    list "origin access control" $controls
    list parameter $parameters
    list "KMS key, in 30 days" $key
    list policy $boundary
    list "bucket, all versions" $doomed
  )
  if [[ "$public " == *" $plain_public "* ]] && ! $frees_name; then
    echo "The bucket $plain_public stays: whoever takes its name becomes the issuer."
    echo "Once nothing trusts its URL, run this with --delete-public-bucket."
  fi
  if [ -z "$plan" ]; then
    echo "Nothing of $name is left to delete in account $account, $region."
    exit
  fi
  printf 'This deletes, in account %s, %s:\n%s\n' "$account" "$region" "$plan"
  warn_of_late_creates
  confirm

  # An issuer may come at any time until the functions are gone.
  $yes || refuse_if_issuers
  if [ -n "$status" ]; then
    remove delete_stack "$stack"
    kind=""
    refuse_if_running
    refuse_if_issuers
  fi
  remove delete_distribution $distributions
  remove delete_access_control $controls
  [ -z "$parameters" ] || xargs -n 10 aws ssm delete-parameters --names <<<"$parameters" >/dev/null
  remove delete_secrets_key $key
  remove delete_boundary $boundary
  remove delete_bucket $doomed
}
echo "$name is uninstalled. Revoke the credentials of its connections and key sources where they were issued."
