//! `gres.conf` as sites write it, and as they should not.

use gres_mapper::text::printable;
use gres_mapper::{Error, ErrorKind};
use slurm_conf::{GresConf, SlurmConf, managed_gpus};

/// The files of each GRES index of node gpu07, without `/dev/nvidia`.
fn order_with(gres: &str, text: &str) -> Result<String, Error> {
    let load = &mut |file: &str| match file {
        "gres.conf" => Ok(text.to_owned()),
        "slurm.conf" => Ok(format!("NodeName=gpu[01-16] Gres={gres}")),
        "more.conf" => Ok("\nName=gpu File=/dev/nvidia5".to_owned()),
        "loop.conf" => Ok("Include gres.conf".to_owned()),
        _ => Err(Error::new(
            ErrorKind::Configuration,
            format!("no {}", printable(file)),
        )),
    };
    let declared = SlurmConf::read("slurm.conf", "gpu07", load)?
        .gpus
        .filter(|_| !gres.is_empty());
    let managed = managed_gpus(
        &GresConf::read("gres.conf", "gpu07", load)?,
        declared.as_deref(),
        None,
    )?;
    Ok(managed
        .iter()
        .map(|gpu| gpu.files.join("+").replace("/dev/nvidia", ""))
        .collect::<Vec<_>>()
        .join(" "))
}

fn order(text: &str) -> Result<String, Error> {
    order_with("", text)
}

#[test]
fn the_forms_that_sites_write() {
    for (text, expected) in [
        (
            "Name=gpu File=/dev/nvidia3\nName=gpu File=/dev/nvidia0",
            "3 0",
        ),
        (
            "Name=gpu File=/dev/nvidia[0,2-3] Count=3 Cores=48-63",
            "0 2 3",
        ),
        (
            "NAME=GPU type=a100 FILE=/dev/nvidia1 CPUs=0,2 Links=-1,,0 Flags=nvidia_gpu_env",
            "1",
        ),
        (
            "Name=gpu MultipleFiles=/dev/nvidia0,/dev/nvidia-caps/nvidia-cap[12-13]",
            "0+-caps/nvidia-cap12+-caps/nvidia-cap13",
        ),
        (
            "NodeName=gpu[01-16,20] Name=gpu File=/dev/nvidia1\nNodeName=gpu7 Name=gpu File=/dev/nvidia2",
            "1",
        ),
        ("NodeName=\"login gpu07\" Name=gpu File=/dev/nvidia1", "1"),
        (
            "NodeName=gpu07 Name=gpu File=/dev/nvidia1\nName=gpu File=/dev/nvidia2",
            "2 1",
        ),
        (
            "NodeName=gpu[0-99999999999],gpu0[0-99999999999] Name=gpu File=/dev/nvidia4",
            "4",
        ),
        (
            "Name=gpu File=/dev/nvidia0 # first\nInclude more.conf\n# Name=gpu File=/dev/nvidia9",
            "0 5",
        ),
        ("\u{feff}Name=gpu \\\r\n  File=\"/dev/nvidia6\"\r\n", "6"),
        (
            "AutoDetect=nvml\nNodeName=gpu07 AutoDetect=off\nName=gpu File=/dev/nvidia0",
            "0",
        ),
        (
            "Name=shard Count=16\nName=mps Count=100\nName=nic File=/dev/nic0\nName=tmpdisk Count=4G",
            "",
        ),
    ] {
        assert_eq!(order(text).as_deref(), Ok(expected), "{text}");
    }
}

#[test]
fn types_follow_slurm_conf_and_are_cut_to_its_counts() {
    let text = "Name=gpu Type=t4 File=/dev/nvidia[0,2]\nName=gpu Type=a100 File=/dev/nvidia[1,3]";
    assert_eq!(order_with("gpu:a100:2,gpu:t4:2", text).unwrap(), "1 3 0 2");
    assert_eq!(
        order_with("gpu:t4:1,gpu:a100:2(S:0),shard:8", text).unwrap(),
        "0 1 3"
    );
}

#[test]
fn an_error_names_file_line_and_cause() {
    for (text, expected) in [
        (
            "\nName=gpu Flie=/dev/nvidia0",
            "gres.conf:2: unknown key 'Flie'",
        ),
        (
            "Name=gpu \\\n File=/dev/nvidia[3-1]",
            "gres.conf:1: '/dev/nvidia[3-1]' is not a list",
        ),
        (
            "Name=gpu File=/dev/nvidia[0-1] Count=3",
            "gres.conf:1: the line counts 3 GPUs but names 2",
        ),
        (
            "Name=gpu File=/dev/nvidia[0-99999999999]",
            "names over 1024 files",
        ),
        (
            "Name=gpu File=/dev/nvidia5\nInclude more.conf",
            "more.conf:2: /dev/nvidia5 is listed twice",
        ),
        ("Include loop.conf", "loop.conf:1: Include gres.conf loops"),
        ("#\n#\nInclude absent.conf", "gres.conf:3: no absent.conf"),
        ("N\0a\0m\0e\0", "gres.conf:1: NUL bytes"),
        (
            "# GPUs\rName=gpu File=/dev/nvidia0\r",
            "gres.conf:1: lines end in CR alone",
        ),
        (
            "NodeName=\"other Name=gpu File=/dev/nvidia0\"",
            "gres.conf:1: the quotes after NodeName= enclose other keys",
        ),
        (
            "Name=\"gpu File=/dev/nvidia0\"",
            "gres.conf:1: the quotes after Name= enclose other keys",
        ),
        (
            "Name=gpu \x1b[2J",
            "gres.conf:1: expected Key=value, found '\\u{1b}[2J'",
        ),
    ] {
        let error = order(text).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn any_spelling_of_a_list_of_gpus_gives_it_back() {
    let mut chance = fastrand::Rng::with_seed(2);
    for _ in 0..2000 {
        let mut minors: Vec<String> = (0..chance.u32(1..20))
            .map(|minor| minor.to_string())
            .collect();
        chance.shuffle(&mut minors);
        let mut text = String::new();
        for group in minors.chunks(chance.usize(1..5)) {
            let mut pick = |choices: &[&'static str]| choices[chance.usize(..choices.len())];
            let (name, gap) = (
                pick(&["Name=gpu", "name=GPU", "NAME = gpu"]),
                pick(&[" ", "\t ", " \\\n", " \\\r\n "]),
            );
            let end = pick(&[
                "\n",
                "\r\n",
                " # File=/dev/nvidia99\n",
                "\n\nNodeName=other Name=gpu File=/dev/nvidia0\n",
            ]);
            text += &format!("{name}{gap}File=/dev/nvidia[{}]{end}", group.join(","));
        }
        assert_eq!(order(&text), Ok(minors.join(" ")), "{text}");
    }
}

#[test]
fn a_garbled_file_is_read_or_refused_with_its_place() {
    let mut chance = fastrand::Rng::with_seed(3);
    let sample = "AutoDetect=off\nNodeName=gpu[01-16] Name=gpu Type=a File=/dev/nvidia[0-3] \\\n Cores=0-7 Links=-1,0\nInclude more.conf";
    for _ in 0..20_000 {
        let mut text: Vec<char> = sample.chars().collect();
        for _ in 0..chance.usize(1..5) {
            let at = chance.usize(..text.len());
            text[at] = chance
                .choice("[]-,=#\\\" \n09é\0\x1b".chars().collect::<Vec<_>>())
                .unwrap();
        }
        if let Err(error) =
            order(&text.iter().collect::<String>()).map_err(|error| error.to_string())
        {
            assert!(
                error.contains(".conf:") && !error.contains(char::is_control),
                "{error}"
            );
        }
    }
}
