//! The command from outside, as far as it needs neither Slurm nor a GPU.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

const PROGRAM: &str = env!("CARGO_BIN_EXE_gpu-remap");
/// Written by the first release. It must never be edited.
const FORMAT_1: &str = include_str!("../../gres-mapper/tests/data/format-1.json");

/// Exit code, output and errors.
fn run(line: &str, input: &[u8]) -> (i32, String, String) {
    let mut command = Command::new(PROGRAM);
    command
        .args(line.split_whitespace())
        .env_clear()
        .env("PATH", "/usr/bin:/bin");
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    // The command may refuse its input before it has read it all.
    let _ = child.stdin.take().unwrap().write_all(input);
    let output = child.wait_with_output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(
        !(out.clone() + &err).contains(|c: char| c.is_control() && c != '\n'),
        "{out:?} {err:?}"
    );
    (output.status.code().expect("no signal"), out, err)
}

fn answer(line: &str, input: &[u8]) -> Value {
    serde_json::from_str(&run(&format!("{line} --json"), input).1).unwrap()
}

#[test]
fn explain_alone_shows_the_reported_case() {
    let task = &answer("explain", b"")["tasks"][3];
    assert_eq!(
        task["slurm"]["environment"]["CUDA_VISIBLE_DEVICES"],
        "1,2,3"
    );
    assert_eq!(
        task["remapped"]["environment"]["CUDA_VISIBLE_DEVICES"],
        "0,1,2,3"
    );
    assert_eq!(task["remapped"]["gpus"], json!([1, 2, 3, 7]));
    assert!(run("explain", b"").1.contains("Stock Slurm loses GPU 1."));
}

#[test]
fn explain_gives_the_sites_own_map_on_an_example_node() {
    let tasks = answer(
        "explain --example lumi-g -n8 -c8 --gpus-per-task=1 --remap by-rank",
        b"",
    );
    assert_eq!(
        tasks["tasks"][0]["remapped"]["gpus"],
        json!([4, 5, 2, 3, 6, 7, 0, 1])
    );
}

#[test]
fn explain_takes_a_line_from_a_ticket() {
    let flags = "-N2 --ntasks-per-node=4 --gres=gpu:4 -p gpu -m cyclic --mem-bind=local --gpu-remap=per-task,cpus,torch";
    let pasted = answer(&format!("explain --allocation 1-3,7 {flags}"), b"");
    assert_eq!(
        values(&pasted, "remapped", "RANK"),
        json!(["0", "2", "4", "6"])
    );
    assert_eq!(pasted["passed_over"], json!(["--partition"]));
    assert_eq!(pasted["tasks"][3]["remapped"]["memory"], json!([1]));
    let (status, page, _) = run(
        &format!("explain --allocation 1-3,7 srun -K1 {flags} python a.py --epochs 3"),
        b"",
    );
    assert!(
        status == 0
            && page.contains("ignores --kill-on-bad-exit, --partition.")
            && page.contains("MEMORY")
    );
    for (line, cause) in [
        ("explain -n2 srun -n4", "after it"),
        ("explain --gpus-per-tsak=1", "--gpus-per-tsak"),
    ] {
        let (status, _, said) = run(line, b"");
        assert!(status == 2 && said.contains(cause), "{said}");
    }
}

#[test]
fn explain_follows_the_plugins_own_rules() {
    let unbound = answer("explain -n2 --gpus=4 --gpu-bind=NONE", b"");
    assert_eq!(unbound["tasks"][0]["remapped"]["gpus"], json!([0, 1, 2, 3]));
    for (slurm, status) in [("26.05", 0), ("26.11", 1)] {
        let line = format!("explain --slurm {slurm} -n2 --gpus-per-task=1 --remap by-rank,strict");
        assert_eq!(
            run(&line, b"").0,
            status,
            "only a checked release has its binding lifted"
        );
    }
}

/// One variable of each task, on one side.
fn values(answer: &Value, side: &str, name: &str) -> Value {
    let tasks = answer["tasks"].as_array().unwrap().iter();
    tasks
        .map(|task| task[side]["environment"][name].clone())
        .collect()
}

#[test]
fn explain_makes_good_a_lifted_binding_where_the_node_cannot_be_mapped() {
    let mut snapshot: Value = serde_json::from_str(FORMAT_1).unwrap();
    snapshot["node"]["gpus"].as_array_mut().unwrap().remove(1);
    let line = "explain --snapshot - --allocation 0-3 -n4 --gpus-per-task=1 --remap per-task";
    let answer = answer(line, snapshot.to_string().as_bytes());
    assert_eq!(
        values(&answer, "remapped", "CUDA_VISIBLE_DEVICES"),
        json!(["0", "1", "2", "3"])
    );
    assert_eq!(answer["warnings"].as_array().unwrap().len(), 1);
}

#[test]
fn explain_knows_that_older_releases_lose_a_gpu_of_a_mask() {
    for (slurm, stock) in [("24.05.8", "0"), ("24.11.4", "0"), ("24.11.5", "0,1")] {
        let line = format!(
            "explain --slurm {slurm} --allocation 0,1,3,5,6 -n2 --gpus=5 --gpu-bind=mask_gpu:0x11,0x1"
        );
        let answer = answer(&line, b"");
        assert_eq!(
            values(&answer, "slurm", "CUDA_VISIBLE_DEVICES"),
            json!([stock, "0"])
        );
        assert_eq!(answer["tasks"][0]["remapped"]["gpus"], json!([0, 6]));
    }
}

#[test]
fn explain_previews_a_sites_default() {
    let line = "explain -n2 --gpus=2 --gpu-bind=single:1 --site-default --remap";
    let (status, page, said) = run(&format!("{line} auto"), b"");
    assert!(status == 0 && page.contains("default=repair") && !page.contains("shuts"));
    assert!(said.contains("'default=auto' is not a valid default"));
    let repaired = answer("explain --site-default", b"");
    assert_eq!(
        values(&repaired, "remapped", "ROCR_VISIBLE_DEVICES")[0],
        "0,1,2,3"
    );
    assert_eq!(
        values(&repaired, "remapped", "CUDA_DEVICE_ORDER")[0],
        Value::Null
    );
}

#[test]
fn a_snapshot_of_format_1_opens_whole() {
    let line = "explain --snapshot - --allocation 1,7 -n2 --gpus=2 --cpu-bind=map_cpu:1,0 --remap per-task,uuid,nic";
    let environment = &answer(line, FORMAT_1.as_bytes())["tasks"][0]["remapped"]["environment"];
    assert_eq!(
        environment["CUDA_VISIBLE_DEVICES"],
        "GPU-cd447e35-b8b6-d8fe-442e-3d437204e52d"
    );
    assert_eq!(environment["UCX_NET_DEVICES"], "mlx5_3:1");
    let stored = serde_json::from_str::<Value>(FORMAT_1).unwrap()["node"].take();
    assert_eq!(
        json!(serde_json::from_value::<gres_mapper::Node>(stored.clone()).unwrap()),
        stored
    );
}

#[test]
fn a_bad_snapshot_is_refused_with_the_cause() {
    for (text, cause) in [
        (FORMAT_1[..900].to_owned(), "not a valid snapshot"),
        (
            FORMAT_1.replace("\"format_version\": 1", "\"format_version\": 2"),
            "format 2 is newer",
        ),
        (
            FORMAT_1.replace("\"minor\": 2", "\"minor\": 3"),
            "two GPUs are /dev/nvidia3",
        ),
        (
            FORMAT_1.replace("0000:07:00.0", "\\u001b[2J"),
            "is not a PCI address",
        ),
        (" ".repeat(5 << 20), "over 4 MiB"),
        ("[".repeat(100_000), "not a valid snapshot"),
    ] {
        let (code, _, errors) = run("explain --snapshot -", text.as_bytes());
        assert!(code == 2 && errors.contains(cause), "{errors}");
    }
}

#[test]
fn no_edit_of_a_snapshot_crashes_explain() {
    let mut chance = fastrand::Rng::with_seed(8);
    let digits: Vec<usize> = FORMAT_1
        .match_indices(char::is_numeric)
        .map(|(at, _)| at)
        .collect();
    for _ in 0..150 {
        let mut text = FORMAT_1.as_bytes().to_vec();
        (0..3).for_each(|_| text[digits[chance.usize(..digits.len())]] = chance.u8(b'0'..=b'9'));
        assert!(
            run(
                "explain --snapshot - -n3 --gpu-bind=closest --remap per-task,nic",
                &text
            )
            .0 <= 2
        );
    }
}

#[test]
fn wrong_use_exits_2_and_names_the_cause() {
    for (line, cause) in [
        ("explain --allocation 1,9", "the node has 8"),
        ("explain --allocation 0-99999999999", "numbers below 1024"),
        (
            "explain --allocation 1,2 -n4 --gpus-per-task=1",
            "ask for 4 GPUs",
        ),
        ("explain --gpu-bind=nearest", "is not none, closest"),
        (
            "exec --remap fastest true",
            "repair, by-rank, per-task, auto, off",
        ),
        ("exec", "PROGRAM"),
        ("doctor -- no-such-program", "no program"),
        ("doctor --log /no/such/log", "cannot read"),
    ] {
        let (code, _, errors) = run(line, b"");
        assert!(code == 2 && errors.contains(cause), "{line}: {errors}");
    }
}

#[test]
fn exec_exits_as_env_does() {
    assert_eq!(
        ["exec false", "exec /etc/passwd", "exec no-such-program"].map(|line| run(line, b"").0),
        [1, 126, 127]
    );
}

#[test]
fn a_closed_pipe_is_no_error() {
    for line in ["explain -n4000", "completions bash", "--help"] {
        let mut child = Command::new(PROGRAM)
            .args(line.split(' '))
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        drop(child.stdout.take());
        let output = child.wait_with_output().unwrap();
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{line}"
        );
    }
}

#[test]
fn every_verb_has_examples_a_man_page_and_completions() {
    let directory = tempfile::tempdir().unwrap();
    run(&format!("man {}", directory.path().display()), b"");
    for action in ["exec", "show", "explain", "check", "snapshot", "doctor"] {
        assert!(run(&format!("{action} --help"), b"").1.contains("Example"));
        assert!(
            fs::read_to_string(directory.path().join(format!("gpu-remap-{action}.1")))
                .unwrap()
                .contains("SYNOPSIS")
        );
        assert!(run("completions zsh", b"").1.contains(action));
    }
}

const MESSAGES: [(&str, &str); 4] = [
    (
        "network-card",
        "User specified HCA mlx5_2 does not have an IP address. Disabling RDMA_CM based multicast",
    ),
    (
        "mpi-malloc",
        "Error in initializing MVAPICH2 ptmalloc library",
    ),
    ("sharp-daemon", "Cannot connect to SHArPD(-8)"),
    ("fabric-provider", "OFI fi_getinfo() failed"),
];

#[test]
fn a_log_gives_one_finding_for_many_ranks_in_any_encoding() {
    for (check, message) in MESSAGES {
        let text: String = (0..20)
            .map(|rank| format!("[rank {rank}] {message}\x1b[0m\r\nSegmentation fault é\n"))
            .collect();
        let utf16 =
            |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<u8>>();
        let latin1 = text.chars().map(|c| c as u8).collect();
        for log in [
            text.clone().into_bytes(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
            latin1,
        ] {
            let findings = answer("doctor --log -", &log)["findings"].take();
            assert_eq!(
                (findings.as_array().unwrap().len(), &findings[0]["check"]),
                (1, &json!(check))
            );
            assert!(
                findings[0]["evidence"]
                    .as_str()
                    .unwrap()
                    .ends_with("(20 times)")
            );
            assert_eq!(run("doctor --log -", &log).0, 1);
        }
    }
}

#[test]
fn a_message_is_found_once_wherever_it_lies_in_a_long_line() {
    for before in [(1 << 20) - 1040, (1 << 20) - 10, 3 << 20] {
        let log = "x".repeat(before) + MESSAGES[2].1 + &"y".repeat(1 << 20);
        assert!(run("doctor --log -", log.as_bytes()).1.contains("(1 time)"));
    }
}

#[test]
fn a_bare_segmentation_fault_gets_no_cause() {
    let (code, output, _) = run(
        "doctor --log -",
        b"Caught error: Segmentation fault (signal 11)\n",
    );
    assert_eq!((code, output.as_str()), (0, "no known cause in this log\n"));
}

#[test]
fn doctor_never_runs_the_program_and_does_not_pass_what_it_cannot_read() {
    let directory = tempfile::tempdir().unwrap();
    let (script, trace) = (
        directory.path().join("script"),
        directory.path().join("ran"),
    );
    fs::write(&script, format!("#!/bin/sh\ntouch {}", trace.display())).unwrap();
    let (code, output, _) = run(&format!("doctor -- {}", script.display()), b"");
    assert!(code == 0 && output.contains("put doctor inside the script") && !trace.exists());
    fs::write(&script, b"\0\x01 no program").unwrap();
    let (code, output, _) = run(&format!("doctor -- {}", script.display()), b"");
    assert!(code == 1 && output.contains("cannot tell"));
    let (code, output, _) = run("doctor -- true", b"");
    assert!(
        code == 0 && output.contains("no finding") && output.contains("the program's libraries")
    );
}

#[test]
fn a_damaged_elf_file_gives_a_message() {
    let (directory, whole, mut chance) = (
        tempfile::tempdir().unwrap(),
        fs::read("/bin/ls").unwrap(),
        fastrand::Rng::with_seed(9),
    );
    let doctor = |bytes: &[u8]| {
        fs::write(directory.path().join("program"), bytes).unwrap();
        run(
            &format!("doctor -- {}/program", directory.path().display()),
            b"",
        )
    };
    for length in [5, 63, 200, 9000] {
        let (code, output, _) = doctor(&whole[..length]);
        assert!(code == 1 && output.contains("damaged ELF file"), "{output}");
    }
    for _ in 0..200 {
        let mut bytes = whole.clone();
        (0..8).for_each(|_| bytes[chance.usize(4..800)] = chance.u8(..));
        assert!(doctor(&bytes).0 <= 1);
    }
}

#[test]
fn exec_keeps_signal_dispositions_as_env_does() {
    for setup in ["", "trap '' PIPE HUP"] {
        let show = "grep ^Sig[IB] /proc/self/status";
        let script =
            format!("{setup}\nenv {show}; echo; {PROGRAM} exec --remap off -- {show}; echo");
        let output = String::from_utf8(
            Command::new("sh")
                .args(["-c", &script])
                .output()
                .unwrap()
                .stdout,
        )
        .unwrap();
        let masks: Vec<&str> = output.split("\n\n").collect();
        assert!(
            masks[0].contains("SigIgn") && masks[0] == masks[1],
            "{output}"
        );
    }
}

#[test]
fn explain_shows_the_cpus_of_both_sides_and_whether_they_are_near() {
    let line =
        "explain --example perlmutter --allocation 0,3 -n2 --remap per-task,cpus,nic --step-cpus";
    let task = &answer(&format!("{line} 0-3,48-51"), b"")["tasks"][0];
    let side = |name: &str| (task[name]["cpus"].clone(), task[name]["near"].clone());
    assert_eq!(side("slurm"), (json!("0-3,48-51"), json!(true)));
    assert_eq!(side("remapped"), (json!("48-51"), json!(true)));
    assert_eq!(
        task["remapped"]["environment"]["FI_CXI_DEVICE_NAME"],
        "cxi0"
    );
    assert!(
        run(&format!("{line} 16-19 --allocation 0"), b"")
            .1
            .contains("numa_node_as_socket")
    );
    let (code, _, said) = run(&format!("{line} 60-70"), b"");
    assert!(
        code == 2 && said.contains("correct the step's CPUs"),
        "{said}"
    );
}

/// The expected CPUs are those that real Slurm gave on a node of this shape.
#[test]
fn explain_binds_tasks_to_cpus_as_slurm_does() {
    let mut snapshot: Value = serde_json::from_str(FORMAT_1).unwrap();
    let domain = |id: u32| {
        let distances: Vec<u32> = (0..8)
            .map(|to| [32, 12, 10][usize::from(to / 4 == id / 4) + usize::from(to == id)])
            .collect();
        json!({"id": id, "cpus": format!("{}-{},{}-{}", 2 * id, 2 * id + 1, 2 * id + 16, 2 * id + 17), "distances": distances})
    };
    snapshot["node"]["domains"] = (0..8).map(domain).collect();
    snapshot["node"]["cores"] = (0..16)
        .map(|core| format!("{core},{}", core + 16))
        .collect();
    for gres in snapshot["node"]["gres"].as_array_mut().unwrap() {
        gres["cpus"] = json!("");
    }
    for (flags, expected) in [
        ("-n3", "0-31 0-31 0-31"),
        ("-n2", "0-7,16-23 8-15,24-31"),
        ("-n4 --exclusive", "0 8 16 24"),
        ("-n4 --cpu-bind=cores", "0,16 8,24 1,17 9,25"),
        ("-n4 --hint=nomultithread", "0 8 1 9"),
        ("-n4 -c2 --threads-per-core=1", "0-1 8-9 2-3 10-11"),
        ("-n4 -c8", "0-3,16-19 8-11,24-27 4-7,20-23 12-15,28-31"),
    ] {
        let answer = answer(
            &format!("explain --snapshot - {flags}"),
            snapshot.to_string().as_bytes(),
        );
        let tasks = answer["tasks"].as_array().unwrap().iter();
        let cpus: Vec<_> = tasks.map(|task| task["cpus"].as_str().unwrap()).collect();
        assert_eq!(cpus.join(" "), expected, "{flags}");
    }
}

#[test]
fn doctor_knows_how_frameworks_fail_to_find_their_gpu() {
    for (line, remedy) in [
        (
            "NCCL WARN Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 7000",
            "per-task",
        ),
        ("The call to cuIpcOpenMemHandle failed.", "by-rank"),
        (
            "UCX ERROR cuIpcOpenMemHandle(mapped_addr, memh, 1) failed: invalid argument",
            "by-rank",
        ),
        (
            "RuntimeError: No CUDA GPUs are available",
            "--gpus-per-node",
        ),
        (
            "RuntimeError: HIP_VISIBLE_DEVICES contains more devices than ROCR_VISIBLE_DEVICES",
            "unset",
        ),
        (
            "You requested gpu: [0, 1]\n But your machine only has: [0]",
            "by-rank",
        ),
        (
            "Unable to initialize backend 'cuda': FAILED_PRECONDITION: No visible GPU devices.",
            "--gpus-per-node",
        ),
        (
            "Please use HIP_VISIBLE_DEVICES instead of ROCR_VISIBLE_DEVICES",
            "export HIP_VISIBLE_DEVICES",
        ),
        (
            "Attempting to start raylet with 4 GPU, but CUDA_VISIBLE_DEVICES contains ['1']",
            "--gpu-remap",
        ),
        (
            "ValueError: No slot '3' specified on host 'localhost'",
            "by-rank",
        ),
        (
            "RuntimeError: Unable to proceed, no GPU resources available",
            "--gpus-per-node",
        ),
    ] {
        let finding = &answer("doctor --log -", line.as_bytes())["findings"][0];
        assert_eq!(finding["check"], "gpu-visibility", "{line}");
        assert!(
            finding["remedy"].as_str().unwrap().contains(remedy),
            "{finding}"
        );
    }
}

#[test]
fn a_script_as_the_program_is_no_finding() {
    let directory = tempfile::tempdir().unwrap();
    for text in [
        "#!/bin/sh\nexec solver\n",
        "#!/usr/bin/env bash\n",
        "exec solver\n",
    ] {
        let script = directory.path().join("job");
        fs::write(&script, text).unwrap();
        let findings =
            answer(&format!("doctor --json {}", script.display()), b"")["findings"].take();
        assert!(
            findings
                .as_array()
                .unwrap()
                .iter()
                .all(|finding| finding["check"] != "program"),
            "{findings}"
        );
    }
}

#[test]
fn explain_takes_fewer_tasks_the_larger_the_node_is() {
    use gres_mapper::{DeviceMinor, Gpu, Node, PciAddress, Vendor};
    let gpu = |n: u16| {
        Gpu::new(
            Vendor::Nvidia,
            DeviceMinor(n.into()),
            PciAddress::new(0, (n + 1) << 8),
        )
    };
    let node =
        gres_mapper::snapshot::Snapshot::new(Node::with_gpus((0..128).map(gpu).collect()), None);
    let snapshot = serde_json::to_vec(&node).unwrap();
    assert_eq!(run("explain --snapshot - -n64", &snapshot).0, 0);
    let (code, _, said) = run("explain --snapshot - -n65", &snapshot);
    assert!(code == 2 && said.contains("at most 64 tasks"), "{said}");
}

#[test]
fn a_log_of_a_port_in_use_or_a_misread_list_gets_a_cause_and_a_remedy() {
    for (line, remedy) in [
        (
            "code: -98, name: EADDRINUSE, message: address already in use",
            "--gpu-remap=torch",
        ),
        (
            "ValueError: Please don't set ROCR_VISIBLE_DEVICES when HIP/CUDA",
            "--gpu-remap",
        ),
        (
            "CUDA error: no CUDA-capable device is detected",
            "--gpus-per-node",
        ),
        ("Illegal value for DeviceIndex: 6", "device 0"),
        ("Invalid CUDA device index \"4\"", "device 0"),
        (
            "invalid literal for int() with base 10: 'MIG-0'",
            "CUDA_VISIBLE_DEVICES=0",
        ),
        (
            "invalid literal for int() with base 10: 'GPU-7f'",
            "without the option uuid",
        ),
    ] {
        let findings = answer("doctor --log -", line.as_bytes())["findings"].take();
        assert!(
            findings[0]["remedy"].as_str().unwrap().contains(remedy),
            "{line}"
        );
    }
}

#[test]
fn a_log_of_a_wrong_number_of_processes_gets_a_remedy_also_from_gzip() {
    for (line, remedy) in [
        ("cuIpcOpenMemHandle: invalid argument", "per-task"),
        (
            "hsa_amd_ipc_memory_attach: HSA_STATUS_ERROR_INVALID_ARGUMENT",
            "per-task",
        ),
        ("(errno: 98 - Address already in use)", "MASTER_PORT"),
        (
            "all CUDA-capable devices are busy or unavailable",
            "per-task",
        ),
        ("KeyError: 'RANK'", "torch"),
        ("environment variable RANK expected, but not set", "torch"),
        (
            "timed out after 60s while trying to connect to (127.0.0.1, 29500)",
            "MASTER_ADDR",
        ),
    ] {
        let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
        std::io::Write::write_all(&mut packed, line.as_bytes()).unwrap();
        for log in [line.as_bytes().to_vec(), packed.finish().unwrap()] {
            let findings = answer("doctor --log -", &log)["findings"].take();
            assert!(
                findings[0]["remedy"].as_str().unwrap().contains(remedy),
                "{line}"
            );
        }
    }
    let (code, _, errors) = run("doctor --log -", b"\xfd7zXZ\0");
    assert!(code == 2 && errors.contains("xzcat FILE | gpu-remap doctor --log -"));
}
