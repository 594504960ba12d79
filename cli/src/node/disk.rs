//! A node's files. Each is replaced whole, so that no kill and no power cut leaves half of one.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use keywell_model::{Problem, Reason, Result, text};

use super::clock::Uptime;
use crate::base::{Progress, Waiting};

pub(super) fn read(path: &Path) -> Result<Option<String>> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(text::decode(&bytes))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(cannot("read", path, &error)),
    }
}

pub(super) fn require(path: &Path) -> Result<String> {
    read(path)?.ok_or_else(|| {
        let hint = "run this on a control plane node, and check the distribution's name";
        Problem::new(Reason::NotFound, format!("there is no {}", path.display()), hint)
    })
}

/// The file gets the owner and mode of `model`, or is private if there is none.
pub(super) fn write(path: &Path, text: &str, model: &Path) -> Result<()> {
    let model = fs::metadata(model).ok().map(|model| Access::of(&model));
    replace(path, text, model, 0o755).map_err(|error| cannot("write", path, &error))
}

/// Its folder is private too, since whoever can open that can hold the lock.
pub(super) fn write_private(path: &Path, text: &str) -> Result<()> {
    replace(path, text, None, 0o700).map_err(|error| cannot("write", path, &error))
}

fn replace(path: &Path, text: &str, access: Option<Access>, folder_mode: u32) -> io::Result<()> {
    let is_same = |found: fs::Metadata| access.is_none_or(|wanted| wanted == Access::of(&found));
    if fs::read(path).is_ok_and(|bytes| bytes == text.as_bytes()) && is_same(fs::metadata(path)?) {
        return Ok(());
    }
    let folder = path.parent().unwrap_or(path);
    if !folder.exists() {
        fs::create_dir_all(folder)?;
        // Whatever the umask, since k0s's API server is not root.
        fs::set_permissions(folder, Permissions::from_mode(folder_mode))?;
    }
    // One name, so that kills leave no heap of keys. The kubelet passes over a dot file.
    let draft = folder.join(".keywell");
    fs::remove_file(&draft).ok();
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    if let Some(Access { user, group, mode }) = access {
        fchown(&file, Some(user), Some(group))?;
        file.set_permissions(Permissions::from_mode(mode))?;
    }
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    File::open(folder)?.sync_all()
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Access {
    user: u32,
    group: u32,
    mode: u32,
}

impl Access {
    fn of(file: &fs::Metadata) -> Self {
        Self { user: file.uid(), group: file.gid(), mode: file.mode() }
    }
}

/// This program's file, which root is going to run for years.
pub(super) fn own_program() -> Result<PathBuf> {
    let path = std::env::current_exe().map_err(|it| cannot("find", Path::new("keywell"), &it))?;
    let is_roots =
        |it: &Path| fs::metadata(it).is_ok_and(|it| it.uid() == 0 && it.mode() & 0o002 == 0);
    if path.ancestors().take(2).all(is_roots) {
        return Ok(path);
    }
    let message =
        format!("the timer would run {} as root, and others can replace it", path.display());
    Err(Problem::new(Reason::Refused, message, "copy it to /usr/local/bin as root, and run that"))
}

/// Its folder goes too, if that is keywell's own and now empty.
pub(super) fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            return Err(cannot("remove", path, &error));
        }
        _ => {}
    }
    if let Some(folder) = path.parent().filter(|folder| folder.ends_with("keywell")) {
        fs::remove_dir(folder).ok();
    }
    Ok(())
}

/// Keeps the timer's run and a user's apart, until the result is dropped or the process ends.
pub(super) fn lock(folder: &Path, progress: &dyn Progress) -> Result<Option<File>> {
    let take = || {
        let file = File::open(folder)?;
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            let _waiting = Waiting::start(progress, "waiting for another run on this node");
            file.lock()?;
        }
        io::Result::Ok(file)
    };
    match take() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        taken => taken.map(Some).map_err(|error| cannot("lock", folder, &error)),
    }
}

pub(super) fn uptime() -> Result<Uptime> {
    let boot = kernel("sys/kernel/random/boot_id")?;
    let seconds = kernel("uptime")?.split(' ').next().and_then(|it| it.parse().ok());
    let elapsed = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    Ok(Uptime { boot, elapsed: elapsed.ok_or_else(not_linux)? })
}

/// As Kubernetes spells it.
pub(super) fn hostname() -> Result<String> {
    Ok(kernel("sys/kernel/hostname")?.to_lowercase())
}

fn kernel(name: &str) -> Result<String> {
    Ok(read(&Path::new("/proc").join(name))?.ok_or_else(not_linux)?.trim().to_owned())
}

fn not_linux() -> Problem {
    Problem::new(
        Reason::Refused,
        "this machine has no /proc as Linux has",
        "run this on a control plane node",
    )
}

fn cannot(verb: &str, path: &Path, error: &io::Error) -> Problem {
    let hint = match error.kind() {
        ErrorKind::PermissionDenied => "run this as root",
        _ => "check the path, and that its disk is writable and has room",
    };
    Problem::new(Reason::Refused, format!("cannot {verb} {}: {error}", path.display()), hint)
}
