//! The local file system: opening, listing and publishing files.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use loader_base::{Error, Result, ensure, error, interrupt, parallel};
use loader_format::name::is_junk;
use tempfile::NamedTempFile;

use super::Listed;

/// The prefix of files that are still being written. The dot hides them from patterns.
pub const TEMPORARY: &str = ".shardline-tmp-";

/// Opens whatever is at `path`, and does not wait for a writer if that is a named pipe.
pub fn open_any(path: &Path) -> Result<File> {
    use std::os::unix::fs::OpenOptionsExt;
    File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
        .map_err(|cause| Error::io("open", path.display(), cause))
}

pub fn open(path: &Path) -> Result<(File, fs::Metadata)> {
    let file = open_any(path)?;
    let metadata = file.metadata().map_err(|cause| Error::io("open", path.display(), cause))?;
    ensure!(metadata.is_file(), Data, "{} is not a regular file", path.display());
    Ok((file, metadata))
}

pub fn read_at(file: &File, path: &Path, buffer: &mut [u8], offset: u64) -> Result<()> {
    file.read_exact_at(buffer, offset).map_err(|cause| read_error(path, cause))
}

/// Returns whether NFS has forgotten an open file, as it does when another node replaces it or after a failover. Opening it
/// again by name may still work.
pub fn is_stale(cause: &io::Error) -> bool {
    cause.kind() == io::ErrorKind::StaleNetworkFileHandle
}

pub fn read_error(path: &Path, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::UnexpectedEof => {
            error!(Data, "{} was cut short while it was being read; restore it", path.display())
        }
        _ => Error::io("read", path.display(), cause),
    }
}

/// Turns off the kernel's read-ahead, which would stray into other ranks' shares.
pub fn read_no_further(file: &File) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::Random);
    let _ = file;
}

/// Returns whether the file is on a file system of this machine's own, and not behind a network or FUSE.
#[cfg(target_os = "linux")]
pub fn is_on_a_disk(file: &File) -> bool {
    use libc::{
        BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, F2FS_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC, TMPFS_MAGIC,
        XFS_SUPER_MAGIC,
    };
    let disks = [
        EXT4_SUPER_MAGIC,
        XFS_SUPER_MAGIC,
        BTRFS_SUPER_MAGIC,
        F2FS_SUPER_MAGIC,
        OVERLAYFS_SUPER_MAGIC,
        TMPFS_MAGIC,
    ];
    rustix::fs::fstatfs(file).is_ok_and(|system| disks.contains(&(system.f_type as _)))
}

#[cfg(not(target_os = "linux"))]
pub fn is_on_a_disk(_: &File) -> bool {
    false
}

pub fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).map_err(|cause| Error::io("create", path.display(), cause))
}

/// Creates a hidden file beside `path`, which is removed unless it is [published](publish).
pub fn temporary(path: &Path) -> Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(Path::new("."));
    create_folder(folder)?;
    let mut builder = tempfile::Builder::new();
    let made = builder.prefix(TEMPORARY).permissions(fs::Permissions::from_mode(0o666)).tempfile_in(folder);
    made.map_err(|cause| Error::io("write", path.display(), cause))
}

/// Gives a finished file its name. With `sync`, it then outlasts a power cut.
pub fn publish(file: NamedTempFile, path: &Path, sync: bool) -> Result<()> {
    let failed = |cause| Error::io("write", path.display(), cause);
    if sync {
        file.as_file().sync_all().map_err(failed)?;
    }
    super::lease::check_path(path)?;
    file.persist(path).map_err(|cause| failed(cause.error))?;
    if let Some(folder) = path.parent().filter(|_| sync) {
        // Some file systems cannot sync a folder.
        let _ = File::open(folder).and_then(|folder| folder.sync_all());
    }
    Ok(())
}

/// Writes a file, unless there is one.
pub fn create(path: &Path, bytes: &[u8], sync: bool) -> Result<()> {
    let failed = |cause| Error::io("write", path.display(), cause);
    let mut file = temporary(path)?;
    file.write_all(bytes).map_err(failed)?;
    if sync {
        file.as_file().sync_all().map_err(failed)?;
    }
    match file.persist_noclobber(path) {
        Ok(_) => Ok(()),
        Err(cause) if cause.error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        // Some mounts have neither links nor a rename that refuses to replace.
        Err(cause) => publish(cause.file, path, sync),
    }
}

/// Removes a file, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
            Err(Error::io("remove", path.display(), cause))
        }
        _ => Ok(()),
    }
}

/// Makes the next read of a file come from its disk, where the system allows that.
pub fn drop_from_page_cache(path: &Path) {
    #[cfg(target_os = "linux")]
    if let Ok(file) = open_any(path) {
        // Pages that have not been written yet are kept.
        let _ = file.sync_data();
        let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed);
    }
    let _ = path;
}

pub fn changed(metadata: &fs::Metadata) -> i64 {
    metadata.mtime().wrapping_mul(1_000_000_000).wrapping_add(metadata.mtime_nsec())
}

/// The files and folders under a root folder.
#[derive(Default)]
pub struct Tree {
    pub files: Vec<Listed>,
    /// The folders right under the root, empty ones too.
    pub top_folders: Vec<Vec<u8>>,
    /// Hidden files and others that an operating system left.
    pub junk: u64,
    /// What could not be read.
    pub faults: Vec<Error>,
}

struct PendingFolder {
    name: Vec<u8>,
    /// The folders that lead here, by device and inode, to notice a link that loops.
    ancestors: Vec<(u64, u64)>,
}

/// Lists the files under `root`, following links. Folders are read on several threads, since on a
/// network file system each `stat` is a round trip.
pub fn walk(root: &Path, recursive: bool) -> Result<Tree> {
    fs::read_dir(root).map_err(|cause| Error::io("list", root.display(), cause))?;
    let (mut tree, mut level) =
        (Tree::default(), vec![PendingFolder { name: Vec::new(), ancestors: Vec::new() }]);
    while !level.is_empty() {
        let mut deeper = Vec::new();
        let add = |(found, folders): (Tree, Vec<PendingFolder>)| {
            tree.files.extend(found.files);
            tree.top_folders.extend(found.top_folders);
            tree.faults.extend(found.faults);
            tree.junk += found.junk;
            deeper.extend(folders.into_iter().filter(|_| recursive));
            Ok(())
        };
        parallel::ordered(level, parallel::io_threads(), |folder| read_folder(root, folder), add)?;
        level = deeper;
    }
    Ok(tree)
}

pub fn under(root: &Path, name: &[u8]) -> PathBuf {
    root.join(std::ffi::OsStr::from_bytes(name))
}

fn read_folder(root: &Path, mut folder: PendingFolder) -> Result<(Tree, Vec<PendingFolder>)> {
    let (path, mut found, mut folders) = (under(root, &folder.name), Tree::default(), Vec::new());
    let opened =
        fs::metadata(&path).and_then(|metadata| Ok(((metadata.dev(), metadata.ino()), fs::read_dir(&path)?)));
    let entries = match opened {
        Ok((identity, _)) if folder.ancestors.contains(&identity) => return Ok((found, folders)),
        Ok((identity, entries)) => {
            folder.ancestors.push(identity);
            entries
        }
        Err(cause) => {
            found.faults.push(Error::io("list", path.display(), cause));
            return Ok((found, folders));
        }
    };
    if folder.ancestors.len() == 2 {
        found.top_folders.push(folder.name.clone());
    }
    for entry in entries {
        interrupt::check()?;
        let entry = entry.map_err(|cause| Error::io("list", path.display(), cause))?;
        let base = entry.file_name();
        if is_junk(base.as_bytes()) {
            found.junk += 1;
            continue;
        }
        let name = [&folder.name[..], if folder.name.is_empty() { &b""[..] } else { b"/" }, base.as_bytes()]
            .concat();
        match entry
            .metadata()
            .and_then(|own| if own.is_symlink() { fs::metadata(entry.path()) } else { Ok(own) })
        {
            Ok(it) if it.is_dir() => {
                folders.push(PendingFolder { name, ancestors: folder.ancestors.clone() })
            }
            Ok(it) if it.is_file() => {
                found.files.push(Listed { name: name.into(), size: it.len(), changed: changed(&it) })
            }
            Ok(_) => found.junk += 1,
            Err(cause) => found.faults.push(Error::io("read", entry.path().display(), cause)),
        }
    }
    Ok((found, folders))
}
