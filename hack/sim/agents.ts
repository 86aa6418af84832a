import { setTimeout as sleep } from 'node:timers/promises';
import { Random } from '../../operator/common/random.ts';
import { extractPrompt } from './answer.ts';
import type { ChatRequest } from './options.ts';
import { fingerprint, uniform } from './random.ts';

/**
 * Simulated agents. Each passes on the findings that it is shown and usually adds its own. The exit's chance of the
 * right output depends on the findings that reach it. Every draw is fixed by the prompt, as at temperature 0.
 */
export interface World {
  seed: number;
  agents: SimAgent[];
  /** The exit's chance with no finding. */
  base: number;
  effects: Effect[];
}

export interface SimAgent {
  name: string;
  system: string;
  /** Its median time. */
  ms: number;
  /** It finds nothing unless it is shown this agent's finding. */
  needs?: string;
}

/** Adds `gain` to the exit's chance if all of these findings reach it, or with `any` if one does. */
interface Effect {
  of: string[];
  any?: boolean;
  gain: number;
}

export const EXIT = { name: 'judge', system: 'Reply with the final number only.', ms: 400 };
/** How often an agent makes its finding. */
const RELIABILITY = 0.95;
/** How often the exit's luck is its own, and not the question's difficulty. */
const NOISE = 0.2;
const TIME_SPREAD = 0.2;

const ROLES = Object.entries({
  planner: 'Break the problem into steps. Do not solve it.',
  resolver: 'Solve the problem step by step.',
  skeptic: 'Look for mistakes in the work so far.',
  calculator: 'Do the arithmetic exactly and show each operation.',
  simplifier: 'Restate the problem in plain words and drop what does not matter.',
  estimator: 'Give a rough estimate of the result and say why.',
  verifier: 'Put the proposed result back into the problem and check it.',
  contrarian: 'Argue for a different result than the obvious one.',
  teacher: 'Explain which principle applies to this problem.',
  summarizer: 'Summarise the work so far in a few lines.',
  units: 'Check that quantities and units are consistent.',
});

/**
 * 6 to 11 agents, listed in an order that works. Some help alone, some only as a pair, some only in order, some are
 * redundant agents of which either will do, and the rest do nothing. With `faint`, the rest help or harm by up to 0.06 each.
 */
export function createScenario(seed: number, faint: boolean = false): World {
  const random = new Random(seed);
  const agents: SimAgent[] = random
    .shuffle(ROLES)
    .slice(0, 6 + (seed % 6))
    .map(([name, system]) => ({ name, system, ms: Math.round(500 * 8 ** random.next()) }));
  const free = random.shuffle(agents);
  const kinds = [
    random.pick(['pair', 'order']),
    ...random.shuffle(['alone', 'pair', 'order', 'redundant']).slice(0, 2),
  ];
  const effects = kinds.slice(0, agents.length < 8 ? 2 : 3).map((kind): Effect => {
    const members = free.splice(0, kind === 'alone' ? 1 : 2).sort((a, b) => agents.indexOf(a) - agents.indexOf(b));
    if (kind === 'order') members[1]!.needs = members[0]!.name;
    return { of: members.map(({ name }) => name), any: kind === 'redundant', gain: 0.15 + 0.1 * random.next() };
  });
  const base = 0.8 + 0.1 * random.next() - effects.reduce((sum, { gain }) => sum + gain, 0);
  if (faint) effects.push(...free.map(({ name }) => ({ of: [name], gain: 0.12 * (random.next() - 0.5) })));
  return { seed, agents, base, effects };
}

/** The exit's chance of the right output with these findings. */
function computeSuccessChance({ base, effects }: World, findings: ReadonlySet<string>): number {
  const holds = ({ of, any }: Effect): boolean => of[any ? 'some' : 'every']((name) => findings.has(name));
  return effects.filter(holds).reduce((sum, { gain }) => sum + gain, base);
}

/** The expected score of a graph in which just these agents can make their findings. */
export function expectedScore({ base, effects }: World, able: ReadonlySet<string>): number {
  const reach = ({ of, any }: Effect): number => {
    const chances = of.map((name) => (able.has(name) ? RELIABILITY : 0));
    return any ? 1 - chances.reduce((all, p) => all * (1 - p), 1) : chances.reduce((all: number, p) => all * p, 1);
  };
  return effects.reduce((sum, effect) => sum + effect.gain * reach(effect), base);
}

export function createQuestionRows(count: number): { question: string; answer: string }[] {
  return Array.from({ length: count }, (_, i) => ({ question: `What is twice ${i}?`, answer: String(2 * i) }));
}

/** What an agent says to a prompt, and how long it takes. */
export function act(world: World, system: string, user: string): { text: string; ms: number } | undefined {
  const agent = [...world.agents, EXIT].find((known) => known.system === system) as SimAgent | undefined;
  const asked = /twice (\d+)/.exec(user)?.[1];
  if (!agent || !asked) return undefined;
  const wording = fingerprint(`${world.seed}/${system}/${user}`);
  const random = new Random(wording % 2 ** 31);
  const ms = agent.ms * Math.exp(TIME_SPREAD * Math.sqrt(12) * (random.next() - 0.5));
  const findings = new Set(user.match(/(?<=<)[\w-]+(?=>)/g));

  if (agent === EXIT) {
    const luck = random.next() < NOISE ? random.next() : uniform(world.seed, 'difficulty', asked);
    return { text: `It is ${2 * Number(asked) + Number(luck >= computeSuccessChance(world, findings))}.`, ms };
  }
  if (random.next() < RELIABILITY && (!agent.needs || findings.has(agent.needs))) findings.add(agent.name);
  // As with a real model, no two prompts get the very same words, so only identical requests can be shared.
  return { text: `Note ${wording.toString(36)}: ${[...findings].map((name) => `<${name}>`).join(' ')}`, ms };
}

/** For the simulated endpoint. Each request takes its agent's time multiplied by `timeScale`. */
export function createAgentResponder(
  world: World,
  timeScale: number,
): (request: ChatRequest) => Promise<string | undefined> {
  return async (request) => {
    const acted = act(world, request.messages[0]!.content as string, extractPrompt(request).lastUser);
    if (acted) await sleep(acted.ms * timeScale);
    return acted?.text;
  };
}

/** The agents, nodes and exit of a WorkflowGraph that runs every agent in a chain. */
export function buildChainSpec({ agents }: World): object {
  return {
    agents: [...agents, EXIT].map(({ name, system }) => ({ name, system })),
    nodes: agents.map(({ name }, i) => ({ name, agent: name, after: i ? [agents[i - 1]!.name] : [] })),
    exit: { agent: EXIT.name },
  };
}
