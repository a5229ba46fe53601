"""A conversation travels in its page's form, so no gateway need remember one."""

from collections.abc import Mapping

from tiltyard_schemas import ChatMessage, ChatRequest


def conversation_in(form: Mapping[str, str]) -> ChatRequest:
    return ChatRequest.model_validate_json(form.get("conversation") or "{}")


def said(conversation: ChatRequest, sender: str, message: str) -> ChatRequest:
    history = (*conversation.chat_history, ChatMessage(sender=sender, message=message))
    return conversation.model_copy(update={"chat_history": history})
