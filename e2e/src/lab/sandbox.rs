//! Running in namespaces of our own. The sandbox has no route out, and when its first process ends
//! the kernel removes every process, link and file in it.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::process::Command;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;

use crate::lab::cost;
use crate::lab::tools::{self, run};

/// This variable is set in every sandbox, to a number that no other has at the same time.
const INSIDE: &str = "HOLDFAST_SANDBOX";
/// Where the lab keeps its files. The folder exists only inside the sandbox.
pub const WORK: &str = "/run/lab";
/// Where a scenario that runs in the suite finds the suite's own [`WORK`].
pub const SUITE: &str = "/run/suite";
/// How the name of every cgroup that the lab makes begins.
const CGROUP_PREFIX: &str = "holdfast-lab";

fn again(arguments: impl IntoIterator<Item = String>) -> Command {
    let mut command = tools::command("setpriv");
    command.args(["--pdeathsig", "KILL", "unshare"]);
    if !nix::unistd::geteuid().is_root() {
        command.args(["--user", "--map-root-user"]);
    }
    command.args(["--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]);
    command
        .arg(std::env::current_exe().unwrap())
        .args(arguments)
        .env(INSIDE, std::process::id().to_string());
    for proxy in ["http_proxy", "https_proxy", "all_proxy"] {
        command.env_remove(proxy).env_remove(proxy.to_uppercase());
    }
    command
}

fn is_inside() -> bool {
    std::env::var_os(INSIDE).is_some() && std::process::id() == 1
}

/// Panics outside the sandbox, so that nothing can touch the machine's own network.
pub fn require() {
    assert!(is_inside(), "the lab runs only in its sandbox: wrap the test in `scenario`");
}

/// Panics outside the sandbox, in a program that the lab starts.
pub fn require_descendant() {
    assert!(std::env::var_os(INSIDE).is_some(), "this program runs only in the lab's sandbox");
}

fn furnish() {
    let suite = std::fs::File::open(WORK);
    run(tools::command("mount").args(["-t", "tmpfs", "-o", "mode=755", "lab", "/run"]));
    if let Ok(hidden) = suite {
        std::fs::create_dir(SUITE).unwrap();
        run(tools::command("mount").args([
            "--no-canonicalize",
            "--bind",
            &format!("/proc/1/fd/{}", hidden.as_raw_fd()),
            SUITE,
        ]));
    }
    // Programs name their shared memory by process id, and every sandbox uses the same ids.
    run(tools::command("mount").args(["-t", "tmpfs", "lab", "/dev/shm"]));
    std::fs::create_dir(WORK).unwrap();
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    // The host name is no Node's name, and does not resolve.
    nix::unistd::sethostname("nowhere.invalid").unwrap();
}

/// Runs the calling test again in a sandbox. `body` must be a closure in the test's function, which
/// names it.
pub fn scenario<F: FnOnce()>(body: F) {
    if is_inside() {
        cost::start();
        furnish();
        body();
        return cost::print();
    }
    let path = std::any::type_name::<F>().trim_end_matches("::{{closure}}");
    let name = path.split_once("::").expect("a test has a path").1;
    let output = again([name, "--exact", "--nocapture"].map(String::from))
        .output()
        .expect("cannot run setpriv");
    let [out, errors] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    println!("{errors}{out}");
    if !output.status.success() {
        // The test harness holds `println!` back until the last scenario has ended. A direct write
        // appears at once.
        let cause: Vec<_> =
            errors.lines().skip_while(|line| !line.contains("panicked at")).take(2).collect();
        let _ = writeln!(std::io::stdout(), "{:.600}", cause.join(" "));
    }
    assert!(
        out.contains("running 1 test"),
        "the sandbox did not start: run as root, or allow user namespaces"
    );
    assert!(output.status.success() && out.contains("1 passed"), "the scenario failed: see above");
}

/// Confines the calling thread to one core, with every thread and program that it starts from now
/// on.
pub fn keep_to_one_core() {
    let this = Pid::from_raw(0);
    let allowed = sched_getaffinity(this).unwrap();
    let mut one = CpuSet::new();
    one.set((0..CpuSet::count()).rfind(|core| allowed.is_set(*core) == Ok(true)).unwrap()).unwrap();
    sched_setaffinity(this, &one).unwrap();
}

/// The name of a cgroup for a host of this sandbox.
pub fn cgroup(host: &str) -> String {
    format!("{CGROUP_PREFIX}-{}-{host}", std::env::var(INSIDE).unwrap())
}

/// Removes the empty cgroups whose names begin like this when it is dropped. Cgroups outlive a
/// sandbox.
struct CgroupSweep(String);

impl Drop for CgroupSweep {
    fn drop(&mut self) {
        let find =
            format!("find /sys/fs/cgroup -depth -type d -path '*/{}-*' -exec rmdir {{}} +", self.0);
        tools::attempt(tools::command("sh").args(["-c", &find]), "");
    }
}

/// A [`scenario`] that makes cgroups, which are removed afterwards.
pub fn scenario_with_cgroups<F: FnOnce()>(body: F) {
    assert!(nix::unistd::geteuid().is_root(), "this test makes cgroups: run it as root");
    let _sweep =
        (!is_inside()).then(|| CgroupSweep(format!("{CGROUP_PREFIX}-{}", std::process::id())));
    scenario(body);
}

/// Runs this program again in a sandbox with these arguments, and returns whether it succeeded.
/// Inside, runs `body`.
pub fn program(arguments: impl IntoIterator<Item = String>, body: impl FnOnce()) -> bool {
    if !is_inside() {
        // This also removes what a run that was killed has left.
        let _sweep = CgroupSweep(CGROUP_PREFIX.into());
        return again(arguments).status().expect("cannot run setpriv").success();
    }
    furnish();
    // A release build aborts without dropping the lab, which would have printed these.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        let tail = format!("tail -n 30 {WORK}/n?-agent.log {WORK}/n?-operator.log >&2");
        let _ = Command::new("sh").args(["-c", &tail]).status();
        std::process::exit(1);
    }));
    // The first process of a namespace gets only the signals that it handles.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    std::thread::spawn(move || {
        runtime.block_on(async { holdfast_cluster::program::stop_signal().unwrap().await });
        std::process::exit(130);
    });
    body();
    std::io::stdout().flush().is_ok()
}
