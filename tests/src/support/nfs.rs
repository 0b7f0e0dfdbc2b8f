//! The kernel's NFS server, on the guest's loopback interface.

use super::sh;

pub struct Nfs;

impl Nfs {
    /// Exports a new, empty directory, and returns its path. The server outlives the case.
    #[track_caller]
    pub fn export(name: &str) -> String {
        sh("[ ! -e /proc/fs/nfsd/threads ] || exit 0
            modprobe nfsd; mount -t nfsd nfsd /proc/fs/nfsd; mkdir -p /run/rpcbind /srv/nfs
            rpcbind
            exportfs -o rw,async,no_root_squash,no_subtree_check,insecure,fsid=1 127.0.0.1:/srv/nfs
            rpc.mountd; rpc.nfsd --host 127.0.0.1 --grace-time 10 2");
        sh(&format!("dir=$(mktemp -d /srv/nfs/{name}.XXXX); chmod 755 $dir; echo $dir"))
    }
}
