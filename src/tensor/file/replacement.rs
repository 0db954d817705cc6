//! Replaces a file's contents in one step.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;
use tempfile::{Builder, TempPath};

/// What any program gives a new file; the umask narrows it.
const NEW_FILE_MODE: u32 = 0o666;
/// As many symbolic links as Linux follows.
const MAX_LINKS: usize = 40;
const TEMPORARY_PREFIX: &str = ".nccl-save-";

/// New contents for a path, unseen until [`Replacement::commit`]. Dropping it leaves the path as it was.
pub struct Replacement {
    target: PathBuf,
    file: File,
    /// None while the file has no name, so that even a kill leaves nothing behind.
    name: Option<TempPath>,
}

impl Replacement {
    pub fn begin(path: &Path) -> io::Result<Self> {
        let old = match fs::metadata(path) {
            Ok(old) => Some(old),
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        if let Some(old) = &old {
            super::require_regular(old)?;
            // A rename needs only the folder's permission, and would replace a file that its owner made read-only.
            rustix::fs::access(path, Access::WRITE_OK)?;
        }
        let target = follow_links(path)?;
        let mode = old.as_ref().map_or(NEW_FILE_MODE, |old| old.mode() & 0o777);
        let (file, name) = match create_unnamed(folder_of(&target), mode) {
            Some(file) => (file, None),
            None => create_named(folder_of(&target), mode).map(|(file, name)| (file, Some(name)))?,
        };
        if let Some(old) = old {
            // Only root may give a file away, and some file systems have no modes: neither is worth a lost save.
            let _ = fchown(&file, Some(old.uid()), Some(old.gid())).or_else(|_| fchown(&file, None, Some(old.gid())));
            let _ = file.set_permissions(old.permissions());
        }
        Ok(Self { target, file, name })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Puts the new contents on the disk, and then in the old ones' place.
    pub fn commit(self) -> io::Result<()> {
        self.file.sync_all()?;
        let folder = folder_of(&self.target);
        let name = match self.name {
            Some(name) => name,
            None => give_name(&self.file, folder)?,
        };
        name.persist(&self.target)?;
        sync_folder(folder)
    }
}

/// Unlike `canonicalize`, this also follows a link to a file that does not exist yet.
fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..=MAX_LINKS {
        if !path.is_symlink() {
            return Ok(path);
        }
        path = folder_of(&path).join(fs::read_link(&path)?);
    }
    Err(Errno::LOOP.into())
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// None where the file system has no unnamed files, or where there is no `/proc` to name one through.
fn create_unnamed(folder: &Path, mode: u32) -> Option<File> {
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(mode)).ok()?);
    descriptor_path(&file).exists().then_some(file)
}

fn create_named(folder: &Path, mode: u32) -> io::Result<(File, TempPath)> {
    // Asked first, so that the error for a missing folder does not speak of a temporary file.
    fs::metadata(folder)?;
    let file = Builder::new().prefix(TEMPORARY_PREFIX).permissions(Permissions::from_mode(mode)).tempfile_in(folder)?;
    Ok(file.into_parts())
}

/// A link cannot replace a file, so an unnamed one takes a temporary name just before the rename.
fn give_name(file: &File, folder: &Path) -> io::Result<TempPath> {
    let link = |name: &Path| Ok(rustix::fs::linkat(CWD, descriptor_path(file), CWD, name, AtFlags::SYMLINK_FOLLOW)?);
    Ok(Builder::new().prefix(TEMPORARY_PREFIX).make_in(folder, link)?.into_temp_path())
}

fn descriptor_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// Makes the rename last through a power cut, where the folder can be opened and its file system can do so.
fn sync_folder(folder: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match File::open(folder).and_then(|folder| folder.sync_all()) {
        Err(error) if matches!(error.kind(), InvalidInput | PermissionDenied | Unsupported) => Ok(()),
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    /// A replacement as it is made on a file system without unnamed files, such as NFS.
    fn named(target: &Path, contents: &str) -> Replacement {
        let (mut file, name) = create_named(folder_of(target), NEW_FILE_MODE).unwrap();
        file.write_all(contents.as_bytes()).unwrap();
        Replacement { target: target.to_owned(), file, name: Some(name) }
    }

    #[test]
    fn a_named_temporary_file_goes_whether_dropped_or_committed() {
        let folder = tempfile::tempdir().unwrap();
        let target = folder.path().join("model");
        let state = || (fs::read_to_string(&target).unwrap(), fs::read_dir(&folder).unwrap().count());
        fs::write(&target, "old").unwrap();

        let abandoned = named(&target, "half");
        assert_eq!(state(), ("old".into(), 2));
        drop(abandoned);
        assert_eq!(state(), ("old".into(), 1));

        named(&target, "new").commit().unwrap();
        assert_eq!(state(), ("new".into(), 1));
    }
}
