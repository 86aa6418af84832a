import { spawn, type SpawnOptions } from 'node:child_process';
import { once } from 'node:events';
import { readdir, readFile } from 'node:fs/promises';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Measured } from './measure.ts';

const SAMPLE_MS = 500;
const TICKS_PER_SECOND = 100;
const KEPT_OUTPUT = 4000;

/** Empty if the process has ended meanwhile. */
const proc = (pid: string, file: string): Promise<string> => readFile(`/proc/${pid}/${file}`, 'utf8').catch(() => '');

/** The CPU ticks of `root` and of every process below it. */
async function countDescendantTicks(root: string): Promise<Map<string, number>> {
  const pids = (await readdir('/proc')).filter((name) => /^\d+$/.test(name));
  const stats = await Promise.all(
    pids.map(async (pid) => {
      const fields = (await proc(pid, 'stat')).split(') ').at(-1)!.split(' ');
      return { pid, parent: fields[1], ticks: Number(fields[11]) + Number(fields[12]) };
    }),
  );
  const tree = new Map([[root, 0]]);
  for (const member of tree.keys()) {
    for (const { pid, parent, ticks } of stats) if (parent === member) tree.set(pid, ticks);
  }
  return tree;
}

/** Proportional set size, so that a page which processes share counts once. */
const readMemoryKiB = async (pid: string): Promise<number> =>
  Number(/^Pss:\s+(\d+)/m.exec(await proc(pid, 'smaps_rollup'))?.[1] ?? 0);

/** Times a command, and samples the memory and CPU of all that it starts. Stops it at the cap. Throws if it fails. */
export async function measureTree(command: string[], options: SpawnOptions, capSeconds: number): Promise<Measured> {
  const start = performance.now();
  // With a PID namespace, nothing that the command starts outlives it.
  const child = spawn('unshare', ['--pid', '--kill-child', '--mount-proc', ...command], {
    ...options,
    stdio: ['ignore', 'pipe', 'pipe'],
    timeout: capSeconds * 1000,
    killSignal: 'SIGKILL',
  });
  let output = '';
  for (const stream of [child.stdout, child.stderr]) {
    stream.on('data', (chunk) => (output = (output + chunk).slice(-KEPT_OUTPUT)));
  }
  const closed = once(child, 'close').then(() => (performance.now() - start) / 1000);

  const ticks = new Map<string, number>();
  let peakKiB = 0;
  while (!(await Promise.race([closed, sleep(SAMPLE_MS)]))) {
    let kib = 0;
    for (const [pid, used] of await countDescendantTicks(`${child.pid}`)) {
      ticks.set(pid, used);
      kib += await readMemoryKiB(pid);
    }
    peakKiB = Math.max(peakKiB, kib);
  }
  if (!child.killed && child.exitCode !== 0) throw new Error(`${command.join(' ')} failed:\n${output}`);
  return {
    startedAt: performance.timeOrigin + start,
    seconds: child.killed ? capSeconds : await closed,
    cpuSeconds: ticks.values().reduce((sum, used) => sum + used, 0) / TICKS_PER_SECOND,
    peakMiB: peakKiB / 1024,
    stopped: child.killed,
  };
}
