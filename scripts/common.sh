# shellcheck shell=bash
# What uninstall.sh and reinstall.sh read of an installation. Nothing here writes to AWS.
# For bash 3.2, where `set -e` does not reach into $(...): assign each result on a line of its own.
# Backticks are JMESPath's, and the two scripts use the variables.
# shellcheck disable=SC2016,SC2034

set -euo pipefail
export AWS_PAGER="" AWS_CLI_AUTO_PROMPT=off

stack=${KEYWELL_STACK:-keywell}
region=${AWS_REGION:-${AWS_DEFAULT_REGION:-}}
name=""
yes=false

scratch=$(mktemp -d "${TMPDIR:-/tmp}/keywell.XXXXXX")
trap 'rm -rf "$scratch"' EXIT

die() {
  printf 'error: %s\n' "$1" >&2
  [ $# -lt 2 ] || printf 'hint: %s\n' "$2" >&2
  exit 1
}

warn() {
  printf 'warning: %s\n' "$1" >&2
}

# Reads the shared options. The script supplies `usage`, and `own_argument` for all else.
parse() {
  while [ $# -gt 0 ]; do
    case $1 in
      -h | --help) usage && exit ;;
      -y | --yes) yes=true ;;
      --stack | --name | --region | --profile)
        case ${2:-} in "" | -*) misused "$1 needs a value" ;; esac
        case $1 in
          --stack) stack=$2 ;;
          --name) name=$2 ;;
          --region) region=$2 ;;
          --profile) use_profile "$2" ;;
        esac
        shift
        ;;
      *) own_argument "$1" || misused "unexpected argument $1" ;;
    esac
    shift
  done
  [[ $stack =~ ^[A-Za-z][A-Za-z0-9-]*$ ]] || misused "$stack is not a stack's name"
}

# Keys in the environment would win over AWS_PROFILE, and may be another account's.
use_profile() {
  unset AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN
  export AWS_PROFILE=$1
}

misused() {
  printf 'error: %s\n\n' "$1" >&2
  usage >&2
  exit 2
}

confirm() {
  local answer=""
  $yes && return
  printf '\nType %s to go on: ' "$name" >&2
  read -r answer || true
  [ "$answer" = "$name" ] || die "not confirmed, and nothing was changed" "type the name, or pass --yes"
}

ask() {
  aws "$@" --output text
}

# As `ask`, with no output if the error matches $1. Any other error is not absence.
ask_unless() {
  local absent=$1
  shift
  ask "$@" 2>"$scratch/error" && return
  grep -q "$absent" "$scratch/error" && return
  cat "$scratch/error" >&2
  return 1
}

# Sets `status` and `kind` (keywell, retained or other) of a stack, both empty if there is none, and
# stores its parameters for `parameter`.
read_stack() {
  ask_unless "(ValidationError).*does not exist" cloudformation describe-stacks --stack-name "$1" \
    --query 'Stacks[0] | [[[StackStatus]], Parameters[].[ParameterKey, ParameterValue] || `[]`][]' \
    >"$scratch/stack"
  status=$(sed -n 1p "$scratch/stack")
  sed 1d "$scratch/stack" | tr '\t' = >"$scratch/parameters"
  kind=${status:+other}
  [ -n "$(parameter Name)" ] || return 0
  if [ -n "$(parameter SweepSchedule)" ] && [ -n "$(parameter AccountRegionalBucket)" ]; then
    kind=keywell
  elif [ -n "$(parameter RetainedPublicBucket)" ]; then
    kind=retained
  fi
}

# The last value wins.
parameter() {
  sed -n "s/^$1=//p" "$scratch/parameters" | tail -n 1
}

# CloudFormation remembers a deleted stack for 90 days. This takes the parameters of the last one that
# was ever complete: a `sam deploy` that failed at the retained buckets does not count.
recall_parameters() {
  local ids id completions status kind
  ids=$(ask cloudformation list-stacks --stack-status-filter DELETE_COMPLETE \
    --query "StackSummaries[?StackName=='$stack'].[CreationTime, StackId]" | sort -r | cut -f 2)
  cp "$scratch/parameters" "$scratch/current"
  for id in $ids; do
    read_stack "$id"
    [ "$kind" = keywell ] || continue
    [ -z "$name" ] || [ "$(parameter Name)" = "$name" ] || continue
    completions=$(ask cloudformation describe-stack-events --stack-name "$id" \
      --query 'StackEvents[?PhysicalResourceId==StackId].[ResourceStatus]')
    if grep -qxE '(CREATE|UPDATE)_COMPLETE' <<<"$completions"; then
      is_recalled=true
      return
    fi
  done
  cp "$scratch/current" "$scratch/parameters"
}

# Finds the account, the stack or what is remembered of it, and the buckets that are there.
locate() {
  local caller elsewhere
  command -v aws >/dev/null || die "the AWS CLI is not installed"
  [ -n "$region" ] || region=$(aws configure get region) || die "no Region is set" "pass --region"
  export AWS_REGION=$region AWS_DEFAULT_REGION=$region
  caller=$(ask sts get-caller-identity --query Arn)
  IFS=: read -r _ partition _ _ account _ <<<"$caller"

  is_recalled=false
  read_stack "$stack"
  case $kind:$status in
    other:REVIEW_IN_PROGRESS) ;; # A change set was made and never run.
    other:*) die "the stack $stack is not keywell's" "pass --stack" ;;
  esac
  if [ "$kind" = keywell ] || [ "$kind" = retained ]; then
    [ "${name:=$(parameter Name)}" = "$(parameter Name)" ] ||
      die "the stack $stack has Name=$(parameter Name), not $name" "correct --stack or --name"
  fi
  [ "$kind" = keywell ] || recall_parameters
  [ -n "$name" ] || name=$(parameter Name)
  [[ ${name:=$stack} =~ ^[a-z0-9-]+$ ]] || die "there is no stack $stack in $region" "pass --stack, or --name"

  control=$name-control-$account-$region
  plain_public=$name-public-$account-$region
  policies=arn:$partition:iam::$account:policy
  # Only this account's buckets are listed, so a stranger's of the same name is never taken for ours.
  buckets=$(ask s3api list-buckets --query "Buckets[?starts_with(Name, '$name-')].[Name]")
  elsewhere=$(sed -n "s/^$name-control-$account-//p" <<<"$buckets" | head -n 1)
  if [ -n "$elsewhere" ] && ! has_bucket "$control"; then
    die "$name is installed in $elsewhere, not in $region" "pass --region $elsewhere"
  fi
  [ "$kind" = keywell ] || refuse_if_running
}

has_bucket() {
  grep -qxF "$1" <<<"$buckets"
}

# A stack of any name, in any Region, may be the one with this Name.
refuse_if_running() {
  local role
  role=$(ask_unless "(NoSuchEntity)" iam get-role --role-name "$name-rotate" --query Role.Arn)
  [ -z "$role" ] || die "another stack uses Name=$name: the role $name-rotate exists" \
    "pass that stack's --stack and --region"
}

# The boundary that a stack of this Name made, also if a reinstalled one now takes it as RoleBoundaryArn.
own_boundary() {
  ask_unless "(NoSuchEntity)" iam get-policy --policy-arn "$policies/$name-workload-boundary" \
    --query "[Policy][?Description=='The most that a role made by keywell can do'].Arn"
}

# Sets `records` to the control bucket's objects that are about one issuer: a key and an ETag a line.
list_records() {
  records=""
  has_bucket "$control" || return 0
  records=$(ask s3api list-objects-v2 --bucket "$control" --query 'Contents[].[Key, ETag] || `[]`') || unreadable
  records=$(awk -F '\t' '
    $1 ~ "^(state/keyring|recovery/keyring|state/registered|status)/[a-z0-9-]+[.]json$" ||
    $1 ~ "^input/[a-z0-9-]+/manifest[.]yaml$"' <<<"$records")
}

# The names of the issuers that have any, destroyed ones included.
recorded_issuers() {
  cut -f 1 <<<"$records" | sed -e 's|/manifest.yaml$||' -e 's|.*/||' -e 's|[.]json$||' | sort -u
}

# Sets `record` to a copy of the first of these objects that exists, or else to /dev/null.
fetch_record() {
  local object etag
  for object in "$@"; do
    etag=$(awk -F '\t' -v key="$object" '$1 == key {print $2}' <<<"$records" | tr -cd '[:alnum:]')
    [ -n "$etag" ] || continue
    record=$scratch/record.$etag
    [ -f "$record" ] || aws s3api get-object --bucket "$control" --key "$object" "$record" >/dev/null || unreadable
    return
  done
  record=/dev/null
}

fetch_keyring() {
  fetch_record "state/keyring/$1.json" "recovery/keyring/$1.json"
}

unreadable() {
  die "cannot read the issuers in $control, so nothing is known to be safe" "mend that, and run this again"
}
