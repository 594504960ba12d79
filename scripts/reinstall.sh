#!/usr/bin/env bash
# Deploys keywell over what a deleted stack retained. See docs/uninstall.md.
# A run that was cut short can be repeated.
# Backticks are JMESPath's.
# shellcheck disable=SC2016

# shellcheck source=scripts/common.sh
. "$(dirname "$0")/common.sh"

usage() {
  cat <<'EOF'
Usage: reinstall.sh [OPTIONS] [Parameter=value]...

Deploys keywell over the buckets of a deleted stack, with that stack's parameters.

  --stack STACK      The stack [default: $KEYWELL_STACK, or keywell]
  --name NAME        Its parameter Name, if it was deleted over 90 days ago [default: STACK]
  --region REGION
  --profile PROFILE
  -y, --yes          Do not ask
EOF
}

: >"$scratch/given"
own_argument() {
  case $1 in
    Name=*) name=${1#*=} ;;
    [A-Z]*=*) printf '%s\n' "$1" >>"$scratch/given" ;;
    *) return 1 ;;
  esac
}

is_given() {
  grep -q "^$1=" "$scratch/given"
}

# Takes a value that follows from what was retained, unless the user gave one.
infer() {
  is_given "$1" || printf '%s=%s\n' "$1" "$2" >>"$scratch/parameters"
}

# Sets `homes` to the buckets of the issuers' documents, `bases` to the URLs that serve those, and
# `has_mint_rules`.
read_issuers() {
  local issuer
  list_records
  has_mint_rules=false
  for issuer in $(recorded_issuers); do
    fetch_keyring "$issuer"
    ! grep -q '^    "mint": {$' "$record" || has_mint_rules=true
    awk -F '"' '
      /^  "/ {in_site = $2 == "site"}
      in_site {site[$2] = $4}
      END {
        uri = site["jwksUri"]
        if (uri) print site["bucket"], substr(uri, 1, length(uri) - length(site["keySetKey"]) - 1)
      }' "$record"
  done >"$scratch/sites"
  homes=$(cut -d ' ' -f 1 "$scratch/sites" | sort -u)
  bases=$(cut -d ' ' -f 2 "$scratch/sites" | sort -u)
}

is_one() {
  [ -n "$1" ] && [[ $1 != *$'\n'* ]]
}

settle_bucket() {
  if ! $is_recalled; then
    if is_one "$homes" && [ "${homes%-an}" != "$plain_public" ]; then infer ExistingBucket "$homes"; fi
    if has_bucket "$plain_public" && ! has_bucket "$plain_public-an"; then infer AccountRegionalBucket false; fi
  fi
  public=$plain_public-an
  [ "$(parameter AccountRegionalBucket)" != false ] || public=$plain_public
  imports_public=false
  if [ -n "$(parameter ExistingBucket)" ]; then
    public=$(parameter ExistingBucket)
  elif has_bucket "$public"; then
    imports_public=true
  fi
  if [ -n "$homes" ] && ! grep -qxF "$public" <<<"$homes"; then
    die "the issuers' documents are in $(xargs <<<"$homes"), not in $public" \
      "leave ExistingBucket and AccountRegionalBucket as they were"
  fi
}

refuse_if_domain_is_taken() {
  local domain holder
  domain=$(parameter DomainName)
  [ -n "$domain" ] || return 0
  holder=$(ask cloudfront list-distributions --query 'DistributionList.Items[].[Id, Aliases.Items[0]] || `[]`' |
    domain=$domain awk '$2 == ENVIRON["domain"] {print $1}')
  [ -z "$holder" ] || die "the distribution $holder has $domain, so a new one cannot" \
    "pass another DomainName; or, if the deleted stack left that distribution, disable and delete it in CloudFront"
}

# A stack cannot take its distribution back, and a new one would have another URL.
settle_cdn() {
  had_cdn=false
  if [ -z "$bases" ]; then
    refuse_if_domain_is_taken
    return
  fi
  if is_given Cdn && [ "$(parameter Cdn)" = true ]; then
    die "Cdn=true would make a new distribution, at another URL than the issuers'" \
      "leave it out: a retained distribution goes on serving"
  fi
  grep -qx Cdn=true "$scratch/parameters" || return 0
  had_cdn=true
  infer Cdn false
  infer DomainName ""
  infer CertificateArn ""
  infer ManagePublicAccess false
}

settle_url() {
  local url
  [ -n "$bases" ] || return 0
  url=$(parameter BaseUrl)
  # The earlier stack's own value stands, even if some issuers are from before it.
  if $is_recalled && ! is_given BaseUrl && { [ -n "$url" ] || ! $had_cdn; }; then return; fi
  if is_given BaseUrl; then
    if [ -z "$url" ]; then
      url=https://$public.s3.$region.amazonaws.com
      [ "$partition" != aws-cn ] || url=$url.cn
    fi
    grep -qxF "$url" <<<"$bases" || die "the issuers are served at $(xargs <<<"$bases"), not at $url" "leave BaseUrl out"
  elif is_one "$bases"; then
    infer BaseUrl "$bases"
  else
    die "the issuers are served at several URLs: $(xargs <<<"$bases")" "pass the one for new issuers as BaseUrl=URL"
  fi
}

# The template sets the bucket's access block by ManagePublicAccess.
settle_access() {
  local is_closed
  $imports_public || return 0
  is_closed=$(ask_unless "(NoSuchPublicAccessBlockConfiguration)" s3api get-public-access-block \
    --bucket "$public" --query PublicAccessBlockConfiguration.RestrictPublicBuckets)
  if [ "$is_closed" = True ]; then
    $is_recalled || infer ManagePublicAccess false
  elif [ "$(parameter ManagePublicAccess)" = false ] && [ "$(parameter SetPublicAccessBlock)" != false ]; then
    die "ManagePublicAccess=false would close $public, which is open" "pass ManagePublicAccess=true"
  fi
}

# With none, the template would make its own again, and fail at the name.
settle_boundary() {
  local role="" boundary
  [ -z "$(parameter RoleBoundaryArn)" ] || return 0
  $is_recalled || role=$(ask iam list-roles --path-prefix "/$name/workloads/" --query 'Roles[].[RoleName]' | sed -n 1p)
  if [ -n "$role" ]; then
    boundary=$(ask iam get-role --role-name "$role" --query 'Role.PermissionsBoundary.PermissionsBoundaryArn || `[]`')
  fi
  [ -n "${boundary:-}" ] || boundary=$(own_boundary)
  echo "RoleBoundaryArn=$boundary" >>"$scratch/parameters"
}

import_buckets() {
  local change=(--stack-name "$stack" --change-set-name "import-$(date +%s)")
  local bucket=ResourceType=AWS::S3::Bucket,LogicalResourceId
  local resources=("$bucket=ControlBucket,ResourceIdentifier={BucketName=$control}")
  local form="account-regional"
  [ "$public" != "$plain_public" ] || form=global
  if $imports_public; then
    resources+=("$bucket=PublicBucket,ResourceIdentifier={BucketName=$public}")
    cp docs/retained.yaml "$scratch/retained.yaml"
  else
    sed '/^  PublicBucket:/,$d' docs/retained.yaml >"$scratch/retained.yaml"
  fi
  aws cloudformation create-change-set "${change[@]}" --change-set-type IMPORT \
    --template-body "file://$scratch/retained.yaml" --resources-to-import "${resources[@]}" --parameters \
    "ParameterKey=Name,ParameterValue=$name" "ParameterKey=RetainedPublicBucket,ParameterValue=$form" >/dev/null
  aws cloudformation wait change-set-create-complete "${change[@]}"
  aws cloudformation execute-change-set "${change[@]}"
  aws cloudformation wait stack-import-complete --stack-name "$stack"
}

parse "$@"
cd "$(dirname "$0")/.."
command -v sam >/dev/null || die "SAM CLI is not installed"
[ ! -f Cargo.toml ] || [ -f .aws-sam/build/template.yaml ] || die "the functions are not built" "run \`sam build\`"
# SAM ignores a parameter that the template lacks.
known=$(sed -n '/^Parameters:/,/^[A-Z]/s/^  \([A-Za-z]*\):.*/\1/p' template.yaml)
while IFS='=' read -r key _; do
  grep -qxF "$key" <<<"$known" || misused "the template has no parameter $key"
done <"$scratch/given"

locate
case $kind:$status in
  : | *:REVIEW_IN_PROGRESS) is_imported=false ;;
  retained:IMPORT_COMPLETE | retained:UPDATE_ROLLBACK_COMPLETE) is_imported=true ;;
  *_IN_PROGRESS) die "the stack $stack is $status" "wait for that to end" ;;
  keywell:CREATE_COMPLETE | keywell:UPDATE_*) die "the stack $stack is installed" "change it with \`sam deploy\`" ;;
  *) die "the stack $stack is $status" "run \`aws cloudformation delete-stack --stack-name $stack --region $region\`, then this again" ;;
esac
has_bucket "$control" || die "there is no bucket $control to reinstall over" \
  "correct --stack, --name or --region; for a new installation, run \`sam deploy\`"

# The template decides the architecture.
sed '/^Architecture=/d' "$scratch/parameters" | cat - "$scratch/given" >"$scratch/merged"
mv "$scratch/merged" "$scratch/parameters"
infer Name "$name"
read_issuers
settle_bucket
settle_cdn
settle_url
settle_access
settle_boundary
if ! $is_recalled && $has_mint_rules; then infer EnableMint true; fi

echo "This deploys the stack $stack over $control and $public, with:"
overrides=()
for key in $known; do
  value=$(parameter "$key")
  [ -n "$value" ] || continue
  echo "  $key=$value"
  # SAM cuts a value at a space, unless it is quoted.
  overrides+=("$key=\"$value\"")
done
$is_recalled || warn "CloudFormation no longer knows the earlier parameters; pass any others as Parameter=value"
confirm

$is_imported || import_buckets
sam deploy --stack-name "$stack" --region "$region" --no-confirm-changeset --parameter-overrides "${overrides[@]}"
echo "$name is reinstalled. \`keywell status --stack $stack\` shows its issuers."
