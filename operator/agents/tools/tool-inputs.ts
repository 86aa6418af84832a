import { ValidationError } from '../../api/errors.ts';
import { type AgentFields, listCapabilities } from '../../api/v1alpha1/template.ts';
import type { Json, Row } from '../../common/json.ts';
import { Prompt } from '../liquid/prompt.ts';

const ONE_PLACEHOLDER = /^\{\{((?!\{\{|\}\}).)*\}\}$/s;
const MAX_DEPTH = 32;
const LABEL_CELL_LENGTH = 200;

type RenderValue = (scope: Row) => Json;

/** What a subtask with tools takes from its row, besides its prompt. */
export interface SandboxInputs {
  /** Paths and contents. */
  inputs: [string, string][];
  /** JSON of the row's scalar cells, truncated. It identifies the subtask's transcript and artifacts to a user. */
  row: string;
  /** The step and id under which the transcript and artifacts are stored. The resolver sets it. */
  record?: { step: string; id: string };
}

function buildRowLabel(scope: Row): string {
  const scalarCells = Object.entries(scope).filter(([, cell]) => typeof cell !== 'object' || JSON.isRawJSON(cell));
  const truncateCell = (cell: Json): Json =>
    typeof cell === 'string' ? cell.slice(0, LABEL_CELL_LENGTH).toWellFormed() : cell;
  return JSON.stringify(Object.fromEntries(scalarCells.map(([name, cell]) => [name, truncateCell(cell)])));
}

/** Renders a template's input files and, if it has no model, its tool's arguments. */
export class ToolInputs {
  readonly prompts: Prompt[] = [];
  readonly arguments: RenderValue | undefined;
  /** The part of the system prompt that lists the input files and required artifacts. */
  readonly instructions: string | undefined;
  readonly #files: [string, Prompt][];

  constructor(template: AgentFields, sourceLocation: string) {
    const { tool, files } = template;
    if (files && !listCapabilities(template).length) {
      throw new ValidationError(
        'InvalidTemplate',
        `${sourceLocation} has files, but no Capability whose sandbox could hold them.`,
      );
    }
    this.arguments = tool && this.#compileValue((tool.arguments ?? {}) as Json, `${sourceLocation} tool.arguments`, 0);
    this.#files = (files?.inputs ?? []).map(({ path, content }, index) => [
      path,
      this.#compilePrompt(content, `${sourceLocation} files.inputs[${index}]`),
    ]);
    const formatPaths = (heading: string, entries: { path: string }[] = []): string[] =>
      entries.length ? [`${heading}: ${entries.map(({ path }) => `/workspace/${path}`).join(', ')}.`] : [];
    const requiredArtifacts = files?.artifacts?.filter(({ optional }) => !optional);
    const lines = [
      ...formatPaths('Your input files', files?.inputs),
      ...formatPaths('Before you answer, write', requiredArtifacts),
    ];
    this.instructions = lines.join('\n') || undefined;
  }

  #compilePrompt(source: string, sourceLocation: string): Prompt {
    this.prompts.push(new Prompt(source, sourceLocation));
    return this.prompts.at(-1)!;
  }

  #compileValue(value: Json, sourceLocation: string, depth: number): RenderValue {
    if (depth > MAX_DEPTH)
      throw new ValidationError('InvalidTemplate', `${sourceLocation} nests beyond ${MAX_DEPTH} levels.`);
    if (typeof value === 'string') return this.#compileText(value, sourceLocation);
    if (value === null || typeof value !== 'object' || JSON.isRawJSON(value)) return () => value;
    const parts = Object.entries(value).map(
      ([key, child]) => [key, this.#compileValue(child, sourceLocation, depth + 1)] as const,
    );
    if (Array.isArray(value)) return (scope) => parts.map(([, render]) => render(scope));
    return (scope) => Object.fromEntries(parts.map(([key, render]) => [key, render(scope)]));
  }

  /**
   * Rejects a placeholder inside other text: a tool can execute any argument, so that would allow command injection.
   */
  #compileText(source: string, sourceLocation: string): RenderValue {
    const prompt = this.#compilePrompt(source, sourceLocation);
    if (prompt.variableNames.length && !ONE_PLACEHOLDER.test(source)) {
      throw new ValidationError(
        'InvalidTemplate',
        `${sourceLocation} puts a cell inside other text, where it could run as a command. Make it an argument of its own, ` +
          'such as env: {TEXT: "{{ text }}"}, or a file in files.inputs.',
      );
    }
    return (scope) => prompt.renderValue(scope);
  }

  render(scope: Row): SandboxInputs {
    return { inputs: this.#files.map(([path, content]) => [path, content.render(scope)]), row: buildRowLabel(scope) };
  }
}
