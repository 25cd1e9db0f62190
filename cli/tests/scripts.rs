//! `doctor --script`, and `explain` with a script or a whole line. No Slurm is needed.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

/// Runs the command in a directory with these `files`, as on a machine without Slurm.
fn run(arguments: &[&str], files: &[(&str, &str)]) -> (i32, String, String) {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::write(directory.path().join(name), text).unwrap();
    }
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpu-remap"));
    command
        .args(arguments)
        .current_dir(&directory)
        .env_clear()
        .env("PATH", "/nowhere")
        .env("SLURM_CONF", "/nowhere");
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(!(out.clone() + &err).contains(|c: char| c.is_control() && c != '\n'));
    assert!(!directory.path().join("ran").exists(), "the script was run");
    (output.status.code().unwrap(), out, err)
}

fn script(header: &str, body: &str) -> String {
    format!("#!/bin/bash\n#SBATCH {header}\n{body}\n")
}

fn doctor(header: &str, body: &str) -> Value {
    let files = [
        ("job.sh", &*script(header, body)),
        (
            "pin",
            "#!/bin/sh\nexport CUDA_VISIBLE_DEVICES=$SLURM_LOCALID\nexec \"$@\"\n",
        ),
        ("ddp.py", "dist.init_process_group()"),
        ("spawns.py", "mp.spawn(main)"),
    ];
    let (status, out, err) = run(&["doctor", "--json", "--script", "job.sh"], &files);
    let answer: Value = serde_json::from_str(&out).expect(&err);
    assert_eq!(status == 0, answer["findings"] == json!([]));
    answer
}

const WHOLE: &str = "-n4 --gres=gpu:4";
const BOUND: &str = "-n4 --gpus-per-task=1";
const UNBOUND: &str = "-n4 --gpus-per-task=1 --gpu-bind=none";
const TWO_NODES: &str = "-N2 --ntasks-per-node=1 --gpus-per-node=4";

#[test]
fn each_fault_is_named_with_its_line() {
    for (header, body, line, evidence) in [
        (
            WHOLE,
            "module load x\nsource env/bin/activate\npython train.py",
            5,
            "only once",
        ),
        (
            WHOLE,
            "export CUDA_VISIBLE_DEVICES=$SLURM_LOCALID\nsrun ./solver",
            3,
            "expands $SLURM_LOCALID",
        ),
        (
            TWO_NODES,
            "R=\"--node_rank $SLURM_NODEID\"\nsrun torchrun --nnodes 2 --nproc_per_node 4 $R a.py",
            3,
            "expands $SLURM_NODEID",
        ),
        (
            WHOLE,
            "srun bash -c \"./solver ${SLURM_PROCID}\"",
            3,
            "expands $SLURM_PROCID",
        ),
        (
            "--ntasks-per-node=4 --gpus-per-node=4",
            "srun torchrun --nproc_per_node=4 train.py",
            3,
            "16 workers on 4 GPUs",
        ),
        (
            WHOLE,
            "srun bash -c 'cd x; python -m torch.distributed.run a.py'",
            3,
            "each of 4 tasks",
        ),
        (
            "-n1 --gres=gpu:2",
            "N=2\ntorchrun --standalone --nproc_per_node=$((N * 2)) train.py",
            4,
            "4 workers on 2 GPUs",
        ),
        (
            "--gres=gpu:4",
            "torchrun --standalone train.py --nproc 4",
            3,
            "1 worker on 4 GPUs",
        ),
        (
            TWO_NODES,
            "srun torchrun --nproc-per-node=gpu train.py",
            3,
            "separate model",
        ),
        (
            BOUND,
            "srun bash -c \"CUDA_VISIBLE_DEVICES=\\$SLURM_LOCALID ./solver\"",
            3,
            "ConstrainDevices",
        ),
        (BOUND, "srun ./pin ./solver", 3, "ConstrainDevices"),
        (
            BOUND,
            "cat <<EOF >select\n#!/bin/bash\nexport ROCR_VISIBLE_DEVICES=\\$SLURM_LOCALID\nexec \\$*\nEOF\nsrun ./select ./solver",
            8,
            "ROCR_VISIBLE_DEVICES=1",
        ),
        (
            "--gres=gpu:4",
            "export CUDA_VISIBLE_DEVICES=$SLURM_JOB_GPUS\npython train.py",
            4,
            "ConstrainDevices",
        ),
        (
            "--gres=gpu:1",
            "CUDA_VISIBLE_DEVICES=3 python train.py",
            3,
            "ConstrainDevices",
        ),
        (
            UNBOUND,
            "time srun -n $SLURM_NTASKS \\\n ./solver",
            3,
            "hides 1 of the step's 4 GPUs",
        ),
        (
            "-n4 --gres=gpu:2",
            "srun --gpu-remap=by-rank python ddp.py",
            3,
            "4 ranks on a node share 2 GPUs",
        ),
        (
            "-N2 --ntasks-per-node=2 --gres=gpu:2",
            "export MASTER_ADDR=localhost\nsrun python a.py",
            4,
            "loopback",
        ),
        (
            "--gres=gpu:1",
            "set -e\n#SBATCH --time=5",
            4,
            "after the first command, in line 3",
        ),
    ] {
        let findings = &doctor(header, body)["findings"];
        assert_eq!(findings.as_array().unwrap().len(), 1, "{body}: {findings}");
        assert_eq!(findings[0]["line"], line, "{body}");
        assert!(
            findings[0]["evidence"].as_str().unwrap().contains(evidence),
            "{body}: {findings}"
        );
    }
}

#[test]
fn right_scripts_and_unknown_ones_have_no_finding() {
    for (header, body) in [
        (
            BOUND,
            "touch ran; echo $(touch ran); srun --gpu-remap=by-rank,torch python train.py",
        ),
        (WHOLE, "srun ./pin ./solver"),
        (UNBOUND, "srun ./pin ./solver"),
        (UNBOUND, "srun ./unread.sh ./solver"),
        (
            UNBOUND,
            "srun bash -c 'CUDA_VISIBLE_DEVICES=$(pick) ./solver'",
        ),
        (UNBOUND, "export SLURM_GPU_REMAP=repair\nsrun ./solver"),
        (UNBOUND, "srun gpu-remap exec -- ./solver"),
        (UNBOUND, "srun $FLAGS ./solver"),
        (
            UNBOUND,
            "F=\nif [ $1 ]; then F=--gpu-remap; fi\nsrun $F ./solver",
        ),
        (
            "--exclusive -n4 --gpus-per-task=1 --gpu-bind=none",
            "srun ./solver",
        ),
        (WHOLE, "export CUDA_VISIBLE_DEVICES=0,1,2,3\nsrun ./solver"),
        (WHOLE, "echo $SLURM_PROCID; srun sh -c 'echo $SLURM_PROCID'"),
        (WHOLE, "python spawns.py"),
        (WHOLE, "python prepare.py\nmpirun ./solver"),
        (
            WHOLE,
            "for i in 0 1 2 3; do CUDA_VISIBLE_DEVICES=$i python a.py & done; wait",
        ),
        (WHOLE, "run() { srun python a.py; }\npython prepare.py\nrun"),
        (WHOLE, "torchrun --nproc_per_node=$SLURM_GPUS_ON_NODE a.py"),
        (WHOLE, "torchrun $ARGS a.py"),
        ("--gres=gpu:4", "export PET_NPROC_PER_NODE=4\ntorchrun a.py"),
        (
            TWO_NODES,
            "srun bash -c 'torchrun --nnodes $SLURM_NNODES --node_rank $SLURM_NODEID --nproc_per_node 4 a.py'",
        ),
        (
            "--gres=gpu:1",
            "##SBATCH -n2\n# SBATCH -n2\ncat >next.sh <<END\n#SBATCH -n2\nEND\n##SBATCH -n2",
        ),
        (
            "-n4 -a 1-3 --requeue --container-image x --licenses=a -W",
            "python a.py",
        ),
        ("-n1 --gpus=1\n#SBATCH hetjob\n#SBATCH -n4", "srun a : b"),
    ] {
        assert_eq!(doctor(header, body)["findings"], json!([]), "{body}");
    }
    let notes = &doctor(
        UNBOUND,
        "export CUDA_LAUNCH_BLOCKING=1\nsrun -n $N a\nsrun --gpu-remap a",
    )["notes"];
    assert!(
        notes[0]
            .as_str()
            .unwrap()
            .starts_with("line 4 was not checked, because it depends on $N")
    );
    assert!(
        notes[1]
            .as_str()
            .unwrap()
            .starts_with("CUDA_LAUNCH_BLOCKING=1")
    );
}

#[test]
fn a_script_that_cannot_be_read_gets_its_cause() {
    let good = script(BOUND, "srun ./solver");
    for (text, cause) in [
        (good.replace('\n', "\r\n"), "CRLF"),
        (format!("\u{feff}{good}"), "byte-order mark"),
        (good.chars().flat_map(|c| [c, '\0']).collect(), "UTF-16"),
        (good.clone() + &"#\n".repeat(200_000), "over 256 KiB"),
        (
            good.clone() + &"( ".repeat(5000) + "a" + &" )".repeat(5000),
            "levels deep",
        ),
        (good.clone() + &"true\n".repeat(3000), "over 2000 commands"),
        (script("-n $N --gpus=1", "srun a"), "invalid value '$N'"),
        (script("--gpus=1 \u{1b}[2J", "srun a"), "neither a flag"),
    ] {
        for arguments in [
            &["doctor", "--script", "job.sh"][..],
            &["explain", "job.sh"],
        ] {
            let (status, out, err) = run(arguments, &[("job.sh", &text)]);
            assert!(
                status > 0 && (out.clone() + &err).contains(cause),
                "{cause}: {out}{err}"
            );
        }
    }
}

#[test]
fn explain_predicts_the_script_and_says_what_it_cannot_know() {
    let text = script(
        UNBOUND,
        "srun ./a\nsrun -n2 --gpu-remap=per-task ./b\nsrun --gres=gpu:$N ./c",
    );
    let (status, out, _) = run(&["explain", "--json", "job.sh"], &[("job.sh", &text)]);
    let steps = &serde_json::from_str::<Value>(&out).unwrap()["steps"];
    assert_eq!((status, &steps[0]["line"]), (0, &json!(3)));
    assert_eq!(steps[0]["tasks"][0]["slurm"]["gpus"], json!([2, 3, 7]));
    assert_eq!(steps[1]["tasks"].as_array().unwrap().len(), 2);
    assert!(
        steps[2]["unknown"]
            .as_str()
            .unwrap()
            .contains("--gres=gpu:$N")
    );
    let (_, out, _) = run(
        &["explain", "sbatch", "-n2", "job.sh"],
        &[("job.sh", &text)],
    );
    assert!(
        out.contains("line 3: srun ./a\n2 tasks on GPUs 1,7")
            && out.contains("assumes that the job gets GPUs 1,7"),
        "{out}"
    );
}

#[test]
fn explain_never_answers_about_another_job() {
    let explain = |line: &str| {
        let arguments: Vec<&str> = ["explain"].into_iter().chain(line.split(' ')).collect();
        run(&arguments, &[("job.sh", &script(BOUND, "python a.py"))])
    };
    for line in [
        "nosuch.sh",
        "job.sh",
        "-n2 job.sh",
        "mpirun -np 8 ./prog",
        "sbatch -n2",
        "srun --auks ./prog",
        "srun --gpus-per-tsak=1 a",
    ] {
        let (status, out, err) = explain(line);
        assert!(
            status == 2 && !out.contains("TASK") && !err.is_empty(),
            "{line}: {out}"
        );
    }
    for (line, part) in [
        ("srun python train.py", "1 task on"),
        ("time srun -n2 --gpus=2 ./prog", "2 tasks on GPUs 0,1"),
        (
            "SLURM_GPU_REMAP=by-rank srun -n2 --gpus=2 ./prog",
            "--gpu-remap=by-rank",
        ),
        (
            "srun -n2 --gpus=2 --container-image x --uenv=y ./prog",
            "ignores --container-image, --uenv",
        ),
        (
            "srun -n2 --gpus=2 gpu-remap exec --remap per-task -- ./prog",
            "--gpu-remap=per-task",
        ),
        (
            "srun -n2 --gpus-per-task=1 gpu-remap exec --remap=by-rank ./prog",
            "exec cannot lift",
        ),
    ] {
        let (status, out, err) = explain(line);
        assert!(
            status == 0 && out.contains(part) && !out.contains("loses"),
            "{line}: {out}{err}"
        );
        assert_eq!(run(&["explain", line], &[]).1, out);
    }
}

#[test]
fn each_message_in_a_log_has_a_cause() {
    for text in [
        "no ROCm-capable device is detected",
        "Multiple GPUs are visible to each MPI rank",
        "MPS client failed to connect",
        "can't honor --ntasks-per-node",
        "detected allocations from overlapping devices",
        "CUDA-capable device(s) is/are busy or unavailable",
    ] {
        let (status, out, _) = run(&["doctor", "--log", "out"], &[("out", text)]);
        assert!(status == 1 && out.contains("remedy: "), "{text}");
    }
}
