#!/bin/sh
# Starts a one-node Slurm cluster in the directory $1, and waits. Run it in new network and PID
# namespaces, so that it is unreachable from outside and its daemons exit with it.
set -eu
cd "$1"
ip link set lo up
ip addr add 127.0.0.2/8 dev lo
head -c 1024 /dev/urandom > munge.key
chmod 600 munge.key
mkdir state spool
cat > slurm.conf <<CONF
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket=$1/munge.socket
StateSaveLocation=$1/state
SlurmdSpoolDir=$1/spool
SlurmctldPidFile=$1/slurmctld.pid
SlurmdPidFile=$1/slurmd.pid
SlurmctldLogFile=$1/slurmctld.log
SlurmdLogFile=$1/slurmd.log
ProctrackType=proctrack/linuxproc
MaxArraySize=2
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=node NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=node Default=YES State=UP
CONF
export SLURM_CONF="$1/slurm.conf"
munged --force --key-file="$1/munge.key" --socket="$1/munge.socket" --pid-file="$1/munge.pid" \
    --log-file="$1/munge.log" --seed-file="$1/munge.seed" 2> munge.err
slurmctld
slurmd -N node
until sinfo --noheader --format=%T 2> /dev/null | grep -q idle; do sleep 0.2; done
touch ready
sleep 900
