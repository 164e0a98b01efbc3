//! The cache's folder, and the names in it.
//!
//! | Name | Holds |
//! | --- | --- |
//! | `ledger` | the total size, and the locks that say who is using what |
//! | `DATASET/OBJECT-SIZE.pages` | a sparse copy of one object |
//! | `DATASET/COUNT-NUMBER.records` | records |
//! | `DATASET/share-TAG` | nothing: it says that some sectors have that tag |

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use loader_format::Digest;

use super::Share;

const VERSION: u32 = 2;
const LEDGER: &str = "ledger";
const COPY_SUFFIX: &str = "pages";
const RECORDS_SUFFIX: &str = "records";
const SHARE_PREFIX: &str = "share-";
/// The unit of `st_blocks`.
const STAT_BLOCK: u64 = 512;
/// A file's time of last use is updated at most this often.
const TOUCH_EVERY: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Folder {
    pub root: PathBuf,
    is_shared: bool,
}

/// The files of one dataset.
pub struct StoredDataset {
    pub digest: Digest,
    pub files: Vec<StoredFile>,
    pub shares: Vec<Share>,
}

pub struct StoredFile {
    pub path: PathBuf,
    /// What it takes on the disk.
    pub size: u64,
    pub used: SystemTime,
    /// The size of its object, if it is a sparse copy.
    pub object_size: Option<u64>,
}

pub fn disk_size(metadata: &fs::Metadata) -> u64 {
    metadata.blocks() * STAT_BLOCK
}

/// Notes that a file is in use, since access times are often not kept.
pub fn touch(file: &File) {
    let age = file.metadata().and_then(|metadata| metadata.modified()).map(|at| at.elapsed());
    if matches!(age, Ok(Ok(age)) if age > TOUCH_EVERY) {
        let _ = file.set_modified(SystemTime::now());
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn digest(name: &str) -> Option<Digest> {
    Digest::try_from(name.to_owned()).ok()
}

impl StoredFile {
    /// Describes a file of the cache, or returns `None` for a file with a name that the cache does not use.
    fn of(entry: &fs::DirEntry) -> Option<Self> {
        let path = entry.path();
        let (name, number) = path.file_stem()?.to_str()?.split_once('-')?;
        digest(name)?;
        let object_size = match path.extension()?.to_str()? {
            COPY_SUFFIX => Some(number.parse().ok()?),
            RECORDS_SUFFIX => None,
            _ => return None,
        };
        let metadata = entry.metadata().ok().filter(fs::Metadata::is_file)?;
        Some(Self { size: disk_size(&metadata), used: metadata.modified().ok()?, object_size, path })
    }
}

impl Folder {
    /// Chooses our own folder inside the user's. Nothing outside it is ever touched.
    pub fn new(directory: &Path) -> Self {
        let is_shared = loader_base::process::env_switch("SHARDLINE_CACHE_SHARED") == Some(true);
        let owner =
            if is_shared { "shared".into() } else { format!("uid{}", rustix::process::geteuid().as_raw()) };
        Self { root: directory.join(format!("shardline-v{VERSION}-{owner}")), is_shared }
    }

    pub fn ledger_path(&self) -> PathBuf {
        self.root.join(LEDGER)
    }

    fn dataset_path(&self, dataset: Digest) -> PathBuf {
        self.root.join(dataset.to_string())
    }

    pub fn copy_path(&self, dataset: Digest, object: Digest, size: u64) -> PathBuf {
        self.root.join(format!("{dataset}/{object}-{size}.{COPY_SUFFIX}"))
    }

    pub fn records_path(&self, dataset: Digest, files: u64, number: u64) -> PathBuf {
        self.root.join(format!("{dataset}/{}-{number}.{RECORDS_SUFFIX}", Digest(files.into())))
    }

    pub fn share_path(&self, dataset: Digest, share: Share) -> PathBuf {
        self.root.join(format!("{dataset}/{SHARE_PREFIX}{}", share.0))
    }

    fn make(&self, folder: &Path) -> io::Result<()> {
        match DirBuilder::new().mode(0o700).create(folder) {
            Ok(()) if self.is_shared => fs::set_permissions(folder, fs::Permissions::from_mode(0o2770)),
            Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => Err(cause),
            _ => Ok(()),
        }
    }

    fn is_ours(&self) -> bool {
        let is_owned =
            |found: &fs::Metadata| self.is_shared || found.uid() == rustix::process::geteuid().as_raw();
        fs::symlink_metadata(&self.root).is_ok_and(|found| found.is_dir() && is_owned(&found))
    }

    /// Makes the folder, and refuses one that another user could have filled.
    pub fn prepare(&self) -> io::Result<()> {
        self.root.parent().map(fs::create_dir_all).transpose()?;
        self.make(&self.root)?;
        self.is_ours().then_some(()).ok_or_else(|| io::Error::other("it is not a folder of this user's"))
    }

    /// Opens a file of the cache for writing, making it and its folders if need be.
    pub fn create(&self, path: &Path) -> io::Result<File> {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let file = options.open(path).or_else(|_| {
            self.prepare()?;
            self.make(path.parent().unwrap_or(path))?;
            options.open(path)
        })?;
        if self.is_shared {
            // This fails for a file that another user made, who has already done it.
            let _ = file.set_permissions(fs::Permissions::from_mode(0o660));
        }
        Ok(file)
    }

    fn datasets(&self) -> impl Iterator<Item = Digest> {
        let folders = entries(&self.root).filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.filter_map(|folder| digest(folder.file_name().to_str()?))
    }

    pub fn is_empty(&self) -> bool {
        self.datasets().next().is_none()
    }

    /// Lists every file, which may take long.
    pub fn scan(&self) -> Vec<StoredDataset> {
        let share =
            |entry: &fs::DirEntry| entry.file_name().to_str()?.strip_prefix(SHARE_PREFIX)?.parse().ok();
        let list = |digest| {
            let mut dataset = StoredDataset { digest, files: Vec::new(), shares: Vec::new() };
            for entry in entries(&self.dataset_path(digest)) {
                dataset.files.extend(StoredFile::of(&entry));
                dataset.shares.extend(share(&entry).map(Share));
            }
            dataset
        };
        self.datasets().map(list).collect()
    }

    /// Removes every copy and record. Others may be doing the same, or storing more.
    pub fn clear(&self) -> io::Result<()> {
        for dataset in self.scan() {
            dataset.files.iter().try_for_each(|file| remove(&file.path))?;
            self.forget(&dataset);
        }
        Ok(())
    }

    /// Removes the folder of a dataset whose files are gone.
    pub fn forget(&self, dataset: &StoredDataset) {
        for &share in &dataset.shares {
            let _ = fs::remove_file(self.share_path(dataset.digest, share));
        }
        let _ = fs::remove_dir(self.dataset_path(dataset.digest));
    }
}

/// Empties a file before it unlinks it, since a reader's mapping would keep its space.
pub fn remove(path: &Path) -> io::Result<()> {
    let _ = File::options().write(true).truncate(true).custom_flags(libc::O_NOFOLLOW).open(path);
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
        _ => Ok(()),
    }
}
