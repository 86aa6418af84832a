import { readFileSync } from 'node:fs';

const TICKS_PER_SECOND = 100;

/** Empty if the process has ended. */
function readProcessFile(pid: number | string, name: string): string {
  try {
    return readFileSync(`/proc/${pid}/${name}`, 'utf8');
  } catch {
    return '';
  }
}

/** Of a process and its children together. */
export function getResidentMiB(pid: number | string): number {
  const ownKiB = Number(/^VmRSS:\s+(\d+)/m.exec(readProcessFile(pid, 'status'))?.[1] ?? 0);
  const children = readProcessFile(pid, `task/${pid}/children`).split(' ').filter(Boolean);
  return children.reduce((sum, child) => sum + getResidentMiB(child), ownKiB / 1024);
}

/** Of all descendants that have ended. */
export function getChildCpuSeconds(): number {
  const fields = readProcessFile('self', 'stat').split(') ').at(-1)!.split(' ');
  return (Number(fields[13]) + Number(fields[14])) / TICKS_PER_SECOND;
}
